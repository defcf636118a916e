# Your own text: add --data.path FILE_OR_FOLDER. The tokenizer stays the run config's.
data:
  class_path: lm_lightning.data.LocalText
  init_args:
    path: null # Python's own documentation
