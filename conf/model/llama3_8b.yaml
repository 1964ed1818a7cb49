# Llama 3.1 8B
dim: 4096
layers: 32
heads: 32
kv_heads: 8
ffn_dim: 14336
vocab_size: 128256
max_positions: 131072
rope_theta: 500000
rope_scaling:
  factor: 8
