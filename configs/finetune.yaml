# Teach an instruct model from conversations, with LoRA: add --data.path FILE. Minutes on two cores. See docs/finetune.md.
model:
  class_path: lm_lightning.models.Pretrained
  init_args:
    name: HuggingFaceTB/SmolLM2-135M-Instruct
    lora:
      rank: 16
      base: bfloat16  # these weights were published in bfloat16, so nothing is lost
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
    batch_size: 1
    val_bytes: 50000  # null holds out 5% of a large file, up to 2 MB
# The run ends at the first of these two. On the command line, --trainer.max_epochs replaces both.
max_tokens: 100000
trainer:
  max_epochs: 3
  log_every_n_steps: 5
val_every: 25
