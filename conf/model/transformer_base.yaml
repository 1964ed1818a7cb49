# The base model of "Attention Is All You Need". It takes its vocabulary from the tokenizer.
dim: 512
encoder_layers: 6
layers: 6
heads: 8
ffn_dim: 2048
norm: layer
post_norm: true
positions: sinusoidal
activation: relu
bias: true
tie_embeddings: true
scale_embeddings: true
dropout: 0.1
label_smoothing: 0.1
