# A probe: copy, in order, the items that lie among blanks. See docs/probes.md.
data:
  class_path: lm_lightning.data.SelectiveCopy
  init_args:
    items: 8
    seq_len: 32
    tokenizer: null # one id for each symbol
size: 100k # --size null keeps the model of the run's config
max_tokens: 250000
val_every: 250
sample_tokens: 0
