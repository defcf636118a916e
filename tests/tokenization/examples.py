"""Small tokenizers of every kind, made on the spot."""

import json
from pydoc_data.topics import topics

import tokenizers
from tokenizers import models, normalizers, pre_tokenizers, trainers

from lm_lightning.tokenization import load_tokenizer

PROSE = "\n".join(topics.values())[:150_000]
SPECIALS = ["<unk>", "<s>", "</s>"]


def byte_level(add_prefix_space=False):
    library = tokenizers.Tokenizer(models.BPE())
    library.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=add_prefix_space)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=500, initial_alphabet=alphabet, special_tokens=["<|endoftext|>"], show_progress=False
    )
    library.train_from_iterator([PROSE[:30_000]], trainer)
    return library


def sentencepiece(prefix):
    """BPE with byte fallback whose tokens span words. Llama 2 adds its space with Prepend, Mistral with Metaspace."""
    library = tokenizers.Tokenizer(models.BPE(unk_token="<unk>", byte_fallback=True))
    if prefix == "Prepend":
        library.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    else:
        library.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    fallback = [f"<0x{byte:02X}>" for byte in range(256)]
    trainer = trainers.BpeTrainer(vocab_size=600, special_tokens=SPECIALS + fallback, show_progress=False)
    library.train_from_iterator(PROSE[:30_000].splitlines(), trainer)
    definition = json.loads(library.to_str())
    del definition["added_tokens"][len(SPECIALS) :]
    return tokenizers.Tokenizer.from_str(json.dumps(definition))


def unigram():
    """It has no byte fallback, so it knows only printable ASCII."""
    pieces = [(special, 0.0) for special in SPECIALS] + [("▁", -2.0), ("▁the", -3.0)]
    library = tokenizers.Tokenizer(models.Unigram(pieces + [(chr(code), -4.0) for code in range(33, 127)], unk_id=0))
    library.pre_tokenizer = pre_tokenizers.Metaspace()
    library.add_special_tokens(SPECIALS)
    return library


def saved(library, folder):
    library.save(str(folder / "tokenizer.json"))
    return load_tokenizer(str(folder))
