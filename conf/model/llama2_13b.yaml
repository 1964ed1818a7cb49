dim: 5120
layers: 40
heads: 40
ffn_dim: 13824
vocab_size: 32000
max_positions: 4096
