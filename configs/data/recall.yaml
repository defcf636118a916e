# A probe: give the value that followed each key. See docs/probes.md.
data:
  class_path: lm_lightning.data.Recall
  init_args:
    pairs: 16
    seq_len: 64
    tokenizer: null # one id for each symbol
size: 100k # --size null keeps the model of the run's config
max_tokens: 800000
val_every: 250
sample_tokens: 0
