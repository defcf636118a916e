# The quickest way that we know to a good small model on a CPU: seconds on two cores. See docs/performance.md.
model:
  class_path: lm_lightning.models.GPT
  init_args:
    width: 64
    layers: 1
    heads: 2
    bigram_rows: 4096
    optim:
      name: muon
      lr: 0.01
      betas: [0.8, 0.95]
      muon_lr: 0.06
      muon_momentum: 0.8
      lr_multipliers: {embedding: 20}
      weight_decay: 0.0
      warmup: 0
      schedule: wsd
      decay_fraction: 0.8
data:
  class_path: lm_lightning.data.LocalText
  init_args:
    path: null  # the built-in corpus: Python's own manual and docstrings
    tokenizer: bytes
    reduce_vocab: false
    seq_len: 64
    batch_size: 32
trainer:
  max_steps: 160
