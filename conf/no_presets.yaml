# The defaults without the `model=` and `optim=` groups. A saved config builds on this, since it would override them.
defaults:
  - shardline_schema
  - cluster.gpu: local
  - override /hydra/job_logging: none
  - override /hydra/hydra_logging: none
  - _self_

# Everything that a run writes goes to run.dir, so Hydra's own folders are off.
hydra:
  output_subdir: null
  run:
    dir: .
  sweep:
    dir: runs
    subdir: .
  help:
    app_name: shardline
    header: "Set any of these as key=value. docs/configuration.md explains them."
    footer: ""
    template: |
      ${hydra.help.header}

      $APP_CONFIG_GROUPS
      $CONFIG
      $FLAGS_HELP
