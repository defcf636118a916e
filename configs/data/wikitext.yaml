# WikiText-2 (raw) from the Hub; --data.path FOLDER reads wiki.valid.raw and wiki.test.raw instead.
data:
  class_path: lm_lightning.data.WikiText
  init_args:
    path: null
    config: wikitext-2-raw-v1
    revision: null
    protocol: full
    tokenizer: null # a trained model's own, else gpt2
    seq_len: null # a trained model's context up to 2048, else 512
    val_bytes: null # the whole split
