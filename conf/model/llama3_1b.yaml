# Llama 3.2 1B
dim: 2048
layers: 16
heads: 32
kv_heads: 8
ffn_dim: 8192
vocab_size: 128256
max_positions: 131072
rope_theta: 500000
rope_scaling:
  factor: 32
tie_embeddings: true
