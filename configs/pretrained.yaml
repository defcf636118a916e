# A Hugging Face model, to score or to fine-tune. Fine-tuning takes a few minutes on two cores. See docs/pretrained.md.
model:
  class_path: lm_lightning.models.Pretrained
  init_args:
    name: HuggingFaceTB/SmolLM2-135M  # or a folder, or any Hub id such as meta-llama/Llama-3.2-1B
    optim:
      name: adamw
      lr: 0.0001
      weight_decay: 0.0
      warmup: 0.1
      schedule: linear
data:
  class_path: lm_lightning.data.LocalText
  init_args:
    path: null  # the built-in corpus: Python's own manual and docstrings
    tokenizer: null  # the model's own
    reduce_vocab: false
    seq_len: 256
    batch_size: 2
    val_bytes: 65536  # null scores all of the held-out text
trainer:
  max_steps: 20
