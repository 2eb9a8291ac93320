"""A text that is tokenized in windows must get the ids that one call gives it."""

import functools
import random
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers, processors, trainers

from kvrelay.services.tokenizer.text import long_text, vocabulary
from kvrelay.services.tokenizer.text.vocabulary import Vocabulary
from tests.support.door_steps import finish
from tests.support.fuzzing import fuzz

PIECES = [" the", " cat", "a", "1", "12", " ", "\n", "=", "é", "e\u0301", "世界", "🌍", "<s>", "<mask>", "It's"]
KINDS = ["byte level", "digits in threes", "sentencepiece", "unigram", "wordpiece"]


@functools.cache
def tokenizer_of(kind):
    options = {"vocab_size": 330, "special_tokens": ["<s>", "</s>", "<unk>"], "show_progress": False}
    tokenizer, trainer = Tokenizer(models.BPE()), trainers.BpeTrainer(max_token_length=8, **options)
    if kind == "byte level":
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=True)
    elif kind == "digits in threes":
        tokenizer.normalizer = normalizers.NFC()
        words = pre_tokenizers.Split(Regex(r" ?\p{L}+|\p{N}{1,3}|\s+(?!\S)|\s+"), "isolated")
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([words, pre_tokenizers.ByteLevel(False, use_regex=False)])
    elif kind == "sentencepiece":
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    elif kind == "unigram":
        tokenizer = Tokenizer(models.Unigram([(piece, -1.0) for piece in ["<unk>", "▁", "▁the", *"thecat12"]], 0))
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
        tokenizer.add_special_tokens(["<s>", "</s>"])
        trainer = None
    else:
        tokenizer, trainer = Tokenizer(models.WordPiece(unk_token="<unk>")), trainers.WordPieceTrainer(**options)
        tokenizer.normalizer = normalizers.BertNormalizer()
        tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    if trainer:
        rng = random.Random(0)
        lines = ["".join(piece * rng.choice([1, 9]) for piece in rng.choices(PIECES, k=9)) for _ in range(200)]
        tokenizer.train_from_iterator(lines, trainer)
    tokenizer.add_special_tokens(["<mask>"])
    ends = [(token, tokenizer.token_to_id(token)) for token in ("<s>", "</s>")]
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A </s>", special_tokens=ends)
    return tokenizer


def encode_in_windows(kind, text, max_tokens=10**9, sizes=None):
    small = {"WINDOW_CHARS": 1024, "MAX_WINDOW_CHARS": 8192, "_STRETCH_CHARS": 128}
    with mock.patch.multiple(long_text, **small), mock.patch.object(vocabulary, "MAX_CHARS_AT_ONCE", 1024):
        return finish(Vocabulary(tokenizer_of(kind)).encode_up_to(text, max_tokens, add_special_tokens=True), sizes)


@pytest.mark.parametrize("kind", KINDS)
@fuzz(15)
@given(st.integers())
def test_windows_give_the_ids_of_one_call(kind, seed):
    rng = random.Random(seed)
    text = "".join(piece * rng.choice([1, 1, 1, 2, 7, 101, 500]) for piece in rng.choices(PIECES, k=40))
    assert encode_in_windows(kind, text) == tokenizer_of(kind).encode(text).ids


@pytest.mark.parametrize("kind", KINDS[:3])
@pytest.mark.parametrize("piece", ["1", "a", " ", "🌍"])
def test_an_endless_run_of_one_character_needs_no_larger_window(kind, piece):
    text, sizes = "the" + piece * 10_001, []
    assert encode_in_windows(kind, text, sizes=sizes) == tokenizer_of(kind).encode(text).ids
    assert max(sizes) == 1024


def test_a_text_that_is_too_long_is_given_up_early_and_one_that_just_fits_is_not():
    text, sizes = " the cat" * 5000, []
    assert encode_in_windows("byte level", text, 100, sizes) is None
    assert sizes == [1024]
    token_ids = tokenizer_of("byte level").encode(text).ids
    assert encode_in_windows("byte level", text, len(token_ids)) == token_ids


def test_a_text_that_cannot_be_cut_is_refused_and_not_tokenized_wrongly():
    assert len(encode_in_windows("wordpiece", "a" * 5000)) == 3
    with pytest.raises(long_text.NoSeam):
        encode_in_windows("wordpiece", "a" * 10_000)
