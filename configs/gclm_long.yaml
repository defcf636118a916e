# The recipe of the original GCLM script. It wants a GPU.
model:
  class_path: lm_lightning.models.GCLM
  init_args:
    width: 256
    layers: 4
    local_kernel: 5
    global_kernel: 256
    fft_size: 1024
    optim:
      name: adamw
      lr: 0.0003
      betas: [0.9, 0.999]
      weight_decay: 0.01
      decay_groups: [all]
      clip: null
      warmup: 0
      schedule: constant
data:
  class_path: lm_lightning.data.LocalText
  init_args:
    path: null
    tokenizer: null  # gpt2
    reduce_vocab: true
    seq_len: 8192
    batch_size: 1
global_batch_size: 8
trainer:
  max_epochs: 25
val_every: 25
