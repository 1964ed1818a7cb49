defaults:
  - no_presets
  - model: tiny
  - optim: null
  - _self_
