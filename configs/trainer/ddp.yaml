# Data parallel: a whole copy of the model on every GPU. torchrun or SLURM sets the number of nodes.
trainer:
  strategy:
    class_path: lightning.pytorch.strategies.DDPStrategy
    dict_kwargs:
      find_unused_parameters: false
