# The CPU, even where there is a GPU.
trainer:
  accelerator: cpu
  devices: 1
