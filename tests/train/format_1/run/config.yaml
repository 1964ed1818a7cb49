# The settings of a shardline run, as resolved.
defaults:
- no_presets
- _self_
model:
  pretrained: null
  family: null
  dim: 8
  layers: 1
  heads: 2
  kv_heads: 1
  head_dim: 4
  ffn_dim: 12
  vocab_size: 290
  max_positions: null
  norm: rms
  norm_eps: 1.0e-05
  positions: rope
  rope_theta: 10000.0
  rope_scaling: null
  activation: swiglu
  bias: false
  qkv_bias: false
  qk_norm: false
  sliding_window: null
  tie_embeddings: true
  dropout: 0.0
  init_std: 0.02
data:
  path: counting.jsonl
  config: null
  split: null
  text_field: text
  prompt_field: null
  response_field: null
  messages_field: null
  per_line: false
  delimiter: null
  quoting: null
  mix: []
  val_path: null
  val_split: null
  tokenizer: bpe
  bpe_size: 290
  chat_template: null
  parse_special_tokens: false
  seq_len: 16
  mask_documents: true
  cache_dir: ~/.cache/shardline
parallel:
  tp: 2
  pp: 1
  dp: 1
  zero: 1
  schedule: 1f1b
  recompute: none
  timeout: 1800.0
train:
  steps: 14
  epochs: null
  tokens: null
  batch_size: 4
  micro_batch_size: 4
  precision: fp32
  compile: false
  device: cpu
  seed: 0
  init_from: null
  stop_at: 10
optim:
  name: muon
  lr: 0.05
  weight_decay: 0.1
  beta1: 0.9
  beta2: 0.95
  eps: 1.0e-08
  momentum: 0.95
  momentum_warmup_steps: 300
  embedding_lr_factor: 4.0
  clip_norm: 1.0
  schedule: cosine
  warmup_steps: 0
  decay_fraction: 0.2
  final_lr_fraction: 0.1
run:
  dir: run
  profile_step: null
checkpoint:
  enabled: true
  every: 500
  minutes: 30.0
  keep: 2
  keep_every: null
  step: null
eval:
  every: 100
  max_rows: 256
  sample: false
wandb:
  project: null
  entity: null
  name: null
generate:
  max_new_tokens: 256
  temperature: 0.8
  top_k: null
  top_p: 1.0
  seed: 0
  prompt: ''
  chat: false
  system: null
export:
  dir: null
  dtype: null
