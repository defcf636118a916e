# Your own text: add --data.path FILE_OR_FOLDER. docs/files.md lists the formats and options.
# The tokenizer is the one in the run's config.
data:
  class_path: lm_lightning.data.LocalText
  init_args:
    path: null # Python's own documentation
