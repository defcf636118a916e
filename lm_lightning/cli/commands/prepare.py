"""`prepare`: tokenise a corpus ahead of training."""

from lm_lightning.cli import options
from lm_lightning.cli.commands.inspect import budget_tokens, training_corpus
from lm_lightning.data import Chat, survey
from lm_lightning.errors import require_positive


def main(argv: list[str]) -> None:
    parser = options.run_parser("prepare", "Build the token shards that fit would build on demand.")
    parser.add_argument(
        "--tokens",
        type=int | float | None,
        help="Prepare for this many training tokens. By default all of a finite corpus, or a stream's budget.",
    )
    config = options.parse(parser, argv)
    require_positive(**{"--tokens": config.tokens})
    corpus = training_corpus(config)
    if isinstance(corpus, Chat):  # checking it has tokenised all of it
        print(f"{corpus.name}: {len(corpus.conversations('train').ids):,} tokens are ready in {corpus.cache.folder}")
    tokens = config.tokens or (None if corpus.is_finite else budget_tokens(config, corpus))
    for name, ready in survey.prepare(corpus, tokens).items():
        print(f"{name}: {ready:,} tokens are ready in {corpus.cache.folder}")
