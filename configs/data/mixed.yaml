# Several sources by shares of tokens. An entry is a Hub id or a local path; see docs/streams.md for its fields.
data:
  class_path: lm_lightning.data.MixedStream
  init_args:
    sources:
      - path: HuggingFaceTB/dclm-edu # for its higher-quality pages, add score_column: edu_int_score and min_score: 3
        weight: 0.75
      - path: HuggingFaceFW/finephrase
        weight: 0.25
        config: all
        column: rollout_results.0.text # the rewrite; `text` is the page that it was made from
    tokenizer: null # a trained model's own, else cl100k
    seq_len: 512
    insert_separator: before
    min_chars: 50
    val_bytes: 1000000
