# The GPU of an Apple-silicon Mac, in float32.
trainer:
  accelerator: mps
  devices: 1
