# FineWeb-Edu, streamed. Any other Hub dataset: --data.path OWNER/NAME [--data.config NAME] [--data.column NAME]
data:
  class_path: lm_lightning.data.FineWeb
  init_args:
    path: HuggingFaceFW/fineweb-edu
    config: null # sample-10BT for FineWeb-Edu, else the dataset's default
    revision: null
    column: null
    template: null
    delimiter: null
    exclude: null
    tokenizer: null # a trained model's own, else gpt2
    val_bytes: 1000000
