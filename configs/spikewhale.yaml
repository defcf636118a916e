# SpikeWhale at its default size, with a window and a budget for a laptop: a few minutes on two cores.
model:
  class_path: lm_lightning.models.SpikeWhale
  init_args:
    width: 256
    layers: 4
    heads: 4
    experts: 4
    mtp_heads: 0
    optim:
      name: muon
      lr: 0.006
      muon_lr: 0.02
      muon_momentum: 0.9
      lr_multipliers: {embedding: 3}
      weight_decay: 0.0
      warmup: 0.03
      schedule: wsd
      decay_fraction: 0.6
data:
  class_path: lm_lightning.data.LocalText
  init_args:
    path: null  # the built-in corpus: Python's own manual and docstrings
    tokenizer: null  # gpt2
    reduce_vocab: true
    seq_len: 256
    batch_size: 8
trainer:
  max_steps: 120
val_every: 60
