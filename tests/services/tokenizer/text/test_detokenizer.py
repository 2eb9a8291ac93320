import random
from unittest import mock

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from kvrelay.services.tokenizer.text import stop_strings
from kvrelay.services.tokenizer.text.detokenizer import Detokenizer
from kvrelay.services.tokenizer.text.stop_strings import StopScanner, StopStrings
from kvrelay.services.tokenizer.text.vocabulary import Vocabulary
from tests.support.door_steps import finish
from tests.support.models import VOCAB_SIZE, tiny_model

TEXT = "Hello 🌍 world, 世界! Ça va? 👩‍👩‍👧 done"


@pytest.fixture(scope="module")
def byte_level():
    return Vocabulary(Tokenizer.from_file(str(tiny_model() / "tokenizer.json")))


@pytest.fixture(scope="module")
def sentencepiece():
    pieces = ["<unk>", "▁", "▁Hello", "▁world", "▁done", *(f"<0x{byte:02X}>" for byte in range(256))]
    tokenizer = Tokenizer(models.Unigram([(piece, -1.0) for piece in pieces], 0, byte_fallback=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    return Vocabulary(tokenizer)


def encode(vocabulary, text):
    return vocabulary.encode([text], add_special_tokens=False)[0]


def run(vocabulary, token_ids, stop=(), min_tokens=0, group=1):
    """The pieces of text, and the number of tokens used."""
    detokenizer = Detokenizer(
        vocabulary.token_bytes, vocabulary.special_ids, StopScanner(StopStrings(stop)), min_tokens
    )
    pieces, total = [], 0
    for start in range(0, len(token_ids), group):
        text, used = detokenizer.add(token_ids[start : start + group])
        pieces.append(text)
        total += used
        if detokenizer.stopped:
            break
    return [*pieces, detokenizer.flush()], total


def test_characters_split_over_tokens_come_out_whole(byte_level):
    token_ids = encode(byte_level, TEXT)
    for end in range(len(token_ids) + 1):
        text = "".join(run(byte_level, token_ids[:end])[0])
        assert TEXT.startswith(text)
    assert text == TEXT


def test_a_sentencepiece_output_keeps_its_leading_space(sentencepiece):
    prompt, output = encode(sentencepiece, "Hello"), encode(sentencepiece, TEXT)
    text = "".join(run(sentencepiece, output)[0])
    assert text == " " + TEXT
    assert sentencepiece.decode(prompt) + text == sentencepiece.decode(prompt + output)


@pytest.mark.parametrize("decoder", [None, decoders.WordPiece(), decoders.Metaspace()])
def test_other_decoders_continue_a_text_as_they_would_write_it(decoder):
    tokenizer = Tokenizer(models.WordLevel({"a": 0, "##b": 1, "▁c": 2}, "a"))
    if decoder:
        tokenizer.decoder = decoder
    vocabulary = Vocabulary(tokenizer)
    assert "a" + "".join(run(vocabulary, [2, 1, 0, 2])[0]) == vocabulary.decode([0, 2, 1, 0, 2])


def test_random_tokens_match_the_tokenizer(byte_level):
    """Invalid bytes, special tokens and ids beyond the tokenizer included."""
    rng = random.Random(0)
    for _ in range(200):
        token_ids = [*rng.choices(range(VOCAB_SIZE + 20), k=30), *encode(byte_level, ".")]
        expected = byte_level.decode([each for each in token_ids if each not in byte_level.special_ids])
        assert "".join(run(byte_level, token_ids, group=rng.randint(1, 5))[0]) == expected


def test_stop_strings_against_a_plain_search(byte_level):
    rng = random.Random(1)
    for _ in range(500):
        token_ids = encode(byte_level, "".join(rng.choices(["a", "b", " the", "界"], k=12)))
        stop = ["".join(rng.choices("ab界 t", k=rng.randint(1, 3))) for _ in range(rng.randint(1, 3))]
        for count in range(1, len(token_ids) + 1):
            expected = byte_level.decode(token_ids[:count]).rstrip("\ufffd")
            if starts := [expected.index(each) for each in stop if each in expected]:
                expected = expected[: min(starts)]
                break
        pieces, used = run(byte_level, token_ids, stop, group=rng.randint(1, 6))
        assert ("".join(pieces), used) == (expected, count)


def test_only_a_possible_stop_is_held_back(byte_level):
    pieces, _ = run(byte_level, encode(byte_level, "x#y#"), ["##"])
    assert pieces == ["x", "", "#y", "", "#"]


def test_stop_strings_wait_for_min_tokens(byte_level):
    token_ids = encode(byte_level, "x#y#z")
    assert run(byte_level, token_ids, ["#"], min_tokens=2)[1] == 2
    pieces, used = run(byte_level, token_ids, ["#"], min_tokens=3)
    assert ("".join(pieces), used) == ("x#y", 4)


def test_a_stop_string_that_ended_before_min_tokens_does_not_end_the_output_later(byte_level):
    token_ids = encode(byte_level, "#+#z")
    assert "".join(run(byte_level, token_ids, ["+", "#+#!"], min_tokens=3)[0]) == "#+#z"
    assert "".join(run(byte_level, token_ids, ["+", "#+#!"], min_tokens=2)[0]) == "#"


def test_long_stop_strings_that_start_as_the_output_does_cost_a_search_or_two_a_token(byte_level, monkeypatch):
    searches = mock.Mock(wraps=stop_strings.bisect_right)
    monkeypatch.setattr(stop_strings, "bisect_right", searches)
    stops = ["#" * 1022 + f"{number:02}" for number in range(64)]
    token_ids = encode(byte_level, "#" * 2000 + "63 and more")
    assert "".join(run(byte_level, token_ids, stops)[0]) == "#" * 978
    assert searches.call_count <= 2 * len(token_ids)


def test_a_long_sequence_decodes_in_steps_as_in_one_call(byte_level, sentencepiece, monkeypatch):
    monkeypatch.setattr("kvrelay.services.tokenizer.text.vocabulary._DECODE_TOKENS", 71)
    for vocabulary in (byte_level, sentencepiece):
        token_ids, sizes = encode(vocabulary, f"{TEXT} " * 100), []
        assert finish(vocabulary.decode_in_steps(token_ids), sizes) == vocabulary.decode(token_ids)
        assert max(sizes) <= 71
