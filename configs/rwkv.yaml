# RWKV-4 with the sizes and recipe published for TinyRWKVLM (Rusty-R2). A step is 16,384 tokens, so the few that fit
# in minutes on two cores only show that it runs: raise --trainer.max_steps, or see rwkv4.yaml for a laptop recipe.
model:
  class_path: lm_lightning.models.RWKV
  init_args:
    width: 512
    layers: 4
    dropout: 0.1
    optim:
      name: adamw
      lr: 0.0003
      betas: [0.9, 0.95]
      weight_decay: 0.1
      decay_groups: [matrix, head, embedding]  # as in RWKV-4, vectors do not decay,
      lr_multipliers: {decay: 2, bonus: 3}  # and these two learn faster
      clip: 1.0
      warmup: 0.05
      schedule: cosine
data:
  class_path: lm_lightning.data.LocalText
  init_args:
    path: null  # the built-in corpus: Python's own manual and docstrings
    tokenizer: null  # gpt2
    reduce_vocab: true
    seq_len: 512
    batch_size: 8
global_batch_size: 32
trainer:
  max_steps: 10
val_every: 250
