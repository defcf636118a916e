# Weights & Biases, beside the CSV and TensorBoard files. Any option is a flag too: --trainer.logger.project NAME
trainer:
  logger:
    class_path: lm_lightning.training.loggers.WandbLogger
    init_args:
      project: null # $WANDB_PROJECT, else lm-lightning
      entity: null # your account's default user or team
      name: null # the run folder's name
      tags: null
      offline: false # with no key or no network, the run is offline anyway
      checkpoints: none # or best, or all: uploaded as artifacts
