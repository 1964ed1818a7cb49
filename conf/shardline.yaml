defaults:
  - no_presets
  - model: tiny
  - optim: null
  - parallel: null
  - _self_
