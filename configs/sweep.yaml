# A W&B sweep, not a run config:  wandb sweep configs/sweep.yaml,  then the `wandb agent` command that it prints.
project: lm-lightning
method: bayes
metric: {name: val/bpb, goal: minimize}
run_cap: 20
parameters: # any flag of `fit`
  model.optim.muon_lr: {distribution: log_uniform_values, min: 0.01, max: 0.16}
  model.optim.lr: {distribution: log_uniform_values, min: 0.001, max: 0.02}
  model.layers: {values: [2, 4, 6]}
# A shell builds the name of each trial's folder, because the agent expands its macros before any trial has an id.
command:
  - sh
  - -c
  - >-
    exec python -m lm_lightning fit --config configs/gclm.yaml --config configs/logger/wandb.yaml
    --run_dir "runs/sweep-$WANDB_SWEEP_ID/$WANDB_RUN_ID" "$@"
  - sh
  - ${args}
