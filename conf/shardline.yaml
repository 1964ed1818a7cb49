defaults:
  - no_presets
  - model: tiny
  - optim: adamw
  - _self_
