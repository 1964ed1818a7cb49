dim: 8192
layers: 80
heads: 64
kv_heads: 8
ffn_dim: 28672
vocab_size: 32000
max_positions: 4096
