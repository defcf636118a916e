# Weights, gradients and optimiser state sharded over all GPUs (FSDP2), for a model too large for one.
trainer:
  strategy:
    class_path: lm_lightning.training.sharded.Sharded
