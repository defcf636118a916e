# A probe: follow a state through a chain of permutations. Two elements make it parity. See docs/probes.md.
data:
  class_path: lm_lightning.data.StateTracking
  init_args:
    elements: 2
    seq_len: 32
    tokenizer: null # one id for each symbol
size: 100k # --size null keeps the model of the run's config
max_tokens: 400000
val_every: 250
sample_tokens: 0
