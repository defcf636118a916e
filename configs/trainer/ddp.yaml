# A whole copy of the model on every GPU. torchrun and SLURM set the number of nodes.
trainer:
  strategy:
    class_path: lightning.pytorch.strategies.DDPStrategy
    dict_kwargs:
      find_unused_parameters: false
      broadcast_buffers: false
