# A GPT of GPT-2 small's size, on FineWeb-Edu, for one GPU or several. docs/gpu.md has its time, memory and loss.
# The rates are nanochat's at this depth and batch.
model:
  class_path: lm_lightning.models.GPT
  init_args:
    width: 768
    layers: 12
    heads: 6
    logit_softcap: 15
    value_embeddings: true
    optim:
      name: muon
      lr: 0.008
      betas: [0.8, 0.95]
      muon_lr: 0.02
      muon_momentum: 0.95
      lr_multipliers: {embedding: 30}
      weight_decay: 0.0
      warmup: 40
      schedule: wsd
      decay_fraction: 0.65
      min_lr_ratio: 0.05
data:
  class_path: lm_lightning.data.FineWeb
  init_args:
    path: HuggingFaceFW/fineweb-edu
    tokenizer: null  # gpt2
    seq_len: 1024
    batch_size: 16  # for 24 GB; an 80 GB card can take 64
    val_bytes: 1000000
global_batch_size: 512
max_tokens: 2.5e+9
val_every: 250
