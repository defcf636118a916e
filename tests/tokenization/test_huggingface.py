import json

import pytest
import tokenizers
from tokenizers import models, normalizers

from lm_lightning.errors import UserError
from lm_lightning.tokenization import load_tokenizer
from tests.tokenization.examples import PROSE, byte_level, saved, sentencepiece, unigram


def test_the_olmo_tokenizer_gives_the_library_ids_and_counts_its_added_tokens(shared):
    path = str(shared / "data/tokenizers/allenai_gpt-neox-olmo-dolma-v1_5.json")
    tokenizer, text = load_tokenizer(path), PROSE[:70_000] + " |||IP_ADDRESS||| 你好世界 🌍"
    ids = tokenizer.encode(text)
    assert ids == tokenizers.Tokenizer.from_file(path).encode(text).ids
    assert tokenizer.byte_lengths[ids].sum() == len(text.encode())
    assert (tokenizer.eos_id, tokenizer.vocab_size) == (50279, 50280)


def test_templates_padding_truncation_and_dropout_in_the_file_are_ignored(tmp_path):
    library = byte_level()
    expected = library.encode(PROSE[:500]).ids
    library.enable_truncation(8)
    library.enable_padding(length=1000)
    library.model.dropout = 0.5
    library.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    assert saved(library, tmp_path).encode(PROSE[:500]) == expected


def test_the_config_names_the_separator_and_ids_may_pass_65535(tmp_path):
    definition = json.loads(byte_level().to_str())
    definition["model"]["vocab"] |= {f"filler{token}": token for token in range(500, 70_000)} | {"<end>": 70_000}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"eos_token": {"content": "<end>"}}))
    definition["model"]["ignore_merges"] = True
    definition["model"]["vocab"]["zebra"] = definition["model"]["vocab"].pop("filler65536")
    tokenizer = saved(tokenizers.Tokenizer.from_str(json.dumps(definition)), tmp_path)
    assert (tokenizer.eos_id, tokenizer.vocab_size, tokenizer.token_bytes(70_000)) == (70_000, 70_001, b"")
    assert tokenizer.encode("zebra") == [65_536]


def test_a_tokenizer_with_no_end_token_has_no_separator(tmp_path):
    assert saved(tokenizers.Tokenizer(models.BPE({"a": 0}, [])), tmp_path).eos_id is None


def test_a_unigram_model_does_not_find_special_tokens_in_text(tmp_path):
    library, text = unigram(), "the </s> end"
    library.encode_special_tokens = True
    assert 2 in library.encode(text).ids
    tokenizer = saved(library, tmp_path)
    assert tokenizer.eos_id == 2
    assert tokenizer.decode(tokenizer.encode(text)) == text


def test_text_that_would_become_the_unknown_token_is_refused_by_name(tmp_path):
    with pytest.raises(UserError, match="no token for '世界'"):
        saved(unigram(), tmp_path).encode("the 世界")


def test_text_that_a_bpe_would_drop_is_refused_by_name(tmp_path):
    tokenizer = saved(tokenizers.Tokenizer(models.BPE({"a": 0, "b": 1, " ": 2}, [])), tmp_path)
    assert tokenizer.encode("a b") == [0, 2, 1]
    with pytest.raises(UserError, match="no token for 'ж'"):
        tokenizer.encode("a жb")


def test_a_normaliser_that_changes_the_text_is_reported_once(tmp_path, caplog):
    library = byte_level()
    library.normalizer = normalizers.Lowercase()
    tokenizer = saved(library, tmp_path)
    tokenizer.encode("quiet")
    assert not caplog.messages
    tokenizer.encode_batch(["a LOUD", "NOISE"])
    [message] = caplog.messages
    assert "'a LOUD' becomes 'a loud'" in message


def test_a_dropped_control_character_is_reported_and_earns_no_bytes(tmp_path, caplog):
    tokenizer = saved(tokenizers.Tokenizer(models.BPE({"a": 0}, [])), tmp_path)
    assert tokenizer.byte_lengths[tokenizer.encode("a\x04a")].sum() == 2
    assert r"'a\x04a' becomes 'aa'" in caplog.text


def test_the_prefix_space_is_no_change_to_report(tmp_path, caplog):
    tokenizer = saved(sentencepiece("Metaspace"), tmp_path)
    tokenizer.encode_batch(["the end", " the end"])
    assert [tokenizer.added_bytes(text) for text in ("the end", " the end", "")] == [1, 0, 0]
    assert not caplog.messages


def test_a_tokenizer_that_forgets_spaces_is_refused(tmp_path):
    with pytest.raises(UserError, match="drops the spaces"):
        saved(tokenizers.Tokenizer(models.WordPiece({"[UNK]": 0, "a": 1, "##a": 2})), tmp_path)


def test_the_chat_template_is_stored_but_is_no_part_of_the_fingerprint(tmp_path):
    plain = saved(unigram(), tmp_path)
    (tmp_path / "chat_template.jinja").write_text("{{ messages }}")
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"bos_token": "<s>", "auto_map": "some.Code"}))
    chatty = load_tokenizer(str(tmp_path / "tokenizer.json"))
    assert chatty.state()["extras"] == {"bos_token": "<s>", "chat_template": "{{ messages }}"}
    assert chatty.fingerprint == plain.fingerprint
