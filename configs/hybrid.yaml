# Gated DeltaNet and attention in turn, with a window and a budget for a laptop. docs/hybrid.md lists the mixers.
model:
  class_path: lm_lightning.models.Hybrid
  init_args:
    width: 256
    mixers: [deltanet, attention, deltanet, attention]
    optim:
      name: muon
      lr: 0.006
      muon_lr: 0.04
      muon_momentum: 0.9
      lr_multipliers: {embedding: 30}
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
  max_steps: 150
val_every: 75
