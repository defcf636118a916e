# Conversations, scored on the assistant's turns: add --data.path FILE_OR_HUB_ID. See docs/finetune.md.
data:
  class_path: lm_lightning.data.Chat
  init_args:
    path: null
    validation_path: null # 5% of the conversations
    config: null
    revision: null
    val_bytes: null # all held-out conversations
