"""Tokenizers as checkpoints publish them, mistakes included."""

import io
import json
import logging
import sys

import pytest
import sentencepiece
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers

from kvrelay.shared.errors import StartupError
from kvrelay.shared.models.tokenizer import load_tokenizer

TEXT = "Hello world, it is  a test"
LARGE_VOCABULARY = 100_001  # transformers looks for Mistral's wrong pattern only in vocabularies past 100,000.


def write_byte_level(folder, model_config, tokenizer_class="PreTrainedTokenizerFast", size=0, special="<s>", **more):
    """Its pattern keeps a word's capitals together, where Tekken's splits before each."""
    tokens = sorted(pre_tokenizers.ByteLevel.alphabet()) + [f"filler{number}" for number in range(size)]
    tokenizer = Tokenizer(models.BPE({token: number for number, token in enumerate(tokens)}, []))
    split = pre_tokenizers.Split(Regex(r" ?\p{L}+|\s+|."), "isolated")
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Sequence([split, to_bytes]), decoders.ByteLevel()
    tokenizer.add_special_tokens([special])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": tokenizer_class, **more}))
    (folder / "config.json").write_text(json.dumps(model_config))
    return tokenizer


@pytest.mark.parametrize("model_type", ["llama", "mistral"])
@pytest.mark.parametrize("label", ["LlamaTokenizerFast", "GemmaTokenizer", "PreTrainedTokenizerFast"])
def test_a_byte_level_tokenizer_keeps_its_spaces_whatever_its_label(tmp_path, model_type, label):
    original = write_byte_level(tmp_path, {"model_type": model_type}, label)
    loaded = load_tokenizer(tmp_path).backend_tokenizer
    token_ids = loaded.encode(TEXT, add_special_tokens=False).ids
    assert (token_ids, loaded.decode(token_ids)) == (original.encode(TEXT).ids, TEXT)


@pytest.mark.parametrize(("own", "expected"), [(None, "from the file"), ("its own", "its own")])
def test_a_template_in_chat_template_json_is_used_if_there_is_no_other(tmp_path, own, expected):
    write_byte_level(tmp_path, {"model_type": "llama"}, chat_template=own)
    assert load_tokenizer(tmp_path).chat_template == own
    (tmp_path / "chat_template.json").write_text('{"chat_template": "from the file"}')
    assert load_tokenizer(tmp_path).chat_template == expected


@pytest.mark.parametrize(("special", "words"), [("<SPECIAL_20>", ["Java", "Script"]), ("<s>", ["JavaScript"])])
def test_only_mistrals_own_tokenizer_gets_its_pattern_fixed_and_neither_warns(tmp_path, caplog, special, words):
    config = {"model_type": "mistral", "transformers_version": "4.50.0"}
    write_byte_level(tmp_path, config, size=LARGE_VOCABULARY, special=special)
    logging.getLogger("transformers").addHandler(caplog.handler)
    try:
        splitter = load_tokenizer(tmp_path).backend_tokenizer.pre_tokenizer
    finally:
        logging.getLogger("transformers").removeHandler(caplog.handler)
    assert [word for word, _ in splitter.pre_tokenize_str("JavaScript")] == words
    assert "fix_mistral_regex" not in caplog.text


def test_a_lone_sentencepiece_model_gets_advice_that_works(tmp_path, monkeypatch):
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([TEXT] * 9),
        model_writer=(model := io.BytesIO()),
        model_type="bpe",
        vocab_size=290,
        byte_fallback=True,
        minloglevel=2,
    )
    (tmp_path / "tokenizer.model").write_bytes(model.getvalue())
    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "LlamaTokenizer"}')
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    with monkeypatch.context() as without_it, pytest.raises(StartupError, match="pip install sentencepiece"):
        without_it.setitem(sys.modules, "sentencepiece", None)
        load_tokenizer(tmp_path)
    expected = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue()).encode("Hello world")
    assert load_tokenizer(tmp_path).encode("Hello world", add_special_tokens=False) == expected
