# Teach an instruct model from conversations, with LoRA: add --data.path FILE. See docs/finetune.md.
model:
  class_path: lm_lightning.models.Pretrained
  init_args:
    name: HuggingFaceTB/SmolLM2-135M-Instruct
    lora:
      rank: 16
      base: auto  # frozen layers are stored in bfloat16, unless that would round them
    optim:
      name: adamw
      lr: 0.001
      weight_decay: 0.0
      warmup: 0.05
      schedule: linear
data:
  class_path: lm_lightning.data.Chat
  init_args:
    path: null
    tokenizer: null  # the model's own
    seq_len: 2048  # longer conversations are left out, and counted
    min_seq_len: 512  # the window shrinks to the longest conversation, down to this
    batch_size: 1
    val_bytes: 50000  # null holds out 5% of a large file, up to 2 MB
# Two passes over the file, and more if that is under 20 steps. A budget on the command line replaces both numbers.
least_steps: 20
trainer:
  max_epochs: 2
  log_every_n_steps: 5
val_every: 0.25  # four times in a run of any length
