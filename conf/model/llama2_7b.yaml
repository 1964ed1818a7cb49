dim: 4096
layers: 32
heads: 32
ffn_dim: 11008
vocab_size: 32000
max_positions: 4096
