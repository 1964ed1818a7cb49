# A Llama small enough for a laptop. It takes its vocabulary from the tokenizer.
dim: 128
layers: 4
heads: 4
kv_heads: 2
ffn_dim: 384
