defaults:
  - no_presets
  - model: tiny
  - optim: muon
  - _self_
