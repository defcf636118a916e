# One CUDA GPU, even where there are several.
trainer:
  accelerator: cuda
  devices: 1
