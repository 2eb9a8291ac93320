import json
import random
import re
from dataclasses import replace

import jsonschema
import pytest
from llguidance import LLMatcher
from transformers import AutoTokenizer

from kvrelay.shared.engine.sampling.grammar import advance_all, preview_all
from kvrelay.shared.errors import Code, RequestError
from kvrelay.shared.grammar.protocol import has_token
from kvrelay.shared.request import Owner, Prompt, Request, SamplingParams
from tests.support.grammars import BlockingCompiler
from tests.support.models import EOS_TOKEN_ID, VOCAB_SIZE, tiny_model
from tests.support.sampling import Seq, bigram_model, bound_sampler, generate

VOCAB = VOCAB_SIZE + 21  # larger than the tokenizer's, and no multiple of 32
MODEL = bigram_model(VOCAB)
STOPS = frozenset({0, EOS_TOKEN_ID})
SCHEMA = {
    "type": "object",
    "properties": {"name": {"type": "string", "maxLength": 12}, "enabled": {"type": "boolean"}},
    "required": ["name", "enabled"],
    "additionalProperties": False,
}
JSON = LLMatcher.grammar_from_json_schema(SCHEMA, overrides={"whitespace_flexible": False})
regex = LLMatcher.grammar_from_regex


@pytest.fixture(scope="module")
def tokenizer():
    return AutoTokenizer.from_pretrained(tiny_model())


@pytest.fixture(scope="module")
def compiler():
    with BlockingCompiler(tiny_model(), VOCAB) as compiler:
        yield compiler


def start(compiler, grammar, output=(), **options):
    params = replace(SamplingParams(max_tokens=100, temperature=1, stop_token_ids=STOPS, grammar=grammar), **options)
    request = Request("test", Prompt([5, 6, 7]), params, output_token_ids=list(output))
    return Seq(params, [5, 6, 7, *output], grammar=compiler.open(request))


@pytest.mark.parametrize("seed", range(5))
def test_output_follows_a_schema_with_drafts_and_after_a_resume(compiler, tokenizer, seed):
    options = {"seed": seed, "top_p": 0.9, "repetition_penalty": 1.2}
    output, _, steps = generate(MODEL, start(compiler, JSON, **options))
    jsonschema.validate(json.loads(tokenizer.decode(output)), SCHEMA)
    assert max(output) < VOCAB_SIZE
    assert generate(MODEL, start(compiler, JSON, output[:6], **options))[0] == output
    rng = random.Random(seed)

    def propose(seq):
        truth = [*output, EOS_TOKEN_ID, 9][len(seq.token_ids) - 3 :][:5]
        return [token if rng.random() < 0.8 else rng.randrange(VOCAB) for token in truth]

    drafted, _, drafted_steps = generate(MODEL, start(compiler, JSON, **options), propose)
    assert drafted == output
    assert drafted_steps < steps


@pytest.mark.parametrize("stop", sorted(STOPS))
def test_any_stop_token_may_follow_complete_text_and_none_before(compiler, tokenizer, stop):
    output, _, _ = generate(MODEL, start(compiler, regex("[0-9]{3,}"), logit_bias={stop: 100}))
    assert re.fullmatch("[0-9]{3}", tokenizer.decode(output[:-1]))
    assert output[-1] == stop


def test_min_tokens_lengthens_what_can_be_lengthened(compiler):
    output, _, _ = generate(MODEL, start(compiler, regex("[0-9]+"), logit_bias={0: 100}, min_tokens=6))
    assert output.index(0) == 6


@pytest.mark.parametrize("options", [{"stop_token_ids": frozenset()}, {"min_tokens": 50}])
def test_the_grammars_end_outranks_ignore_eos_and_min_tokens(compiler, tokenizer, options):
    seq = start(compiler, regex("[0-9]{1,4}"), logit_bias={EOS_TOKEN_ID: 100}, **options)
    assert re.fullmatch("[0-9]{4}", tokenizer.decode(generate(MODEL, seq)[0]))


def test_a_sequence_resumed_at_the_grammars_end_gets_no_more(compiler, tokenizer):
    output = tokenizer.encode("yes")
    assert generate(MODEL, start(compiler, regex("yes"), output, stop_token_ids=frozenset()))[0] == output


def test_a_grammar_may_name_added_tokens(tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(tiny_model())
    tokenizer.add_tokens(["<tool_call>"])
    tokenizer.save_pretrained(tmp_path)
    with BlockingCompiler(tmp_path, VOCAB) as compiler:
        seq = start(compiler, 'start: <tool_call> "x" <|im_start|>')
        assert generate(MODEL, seq)[0] == tokenizer.convert_tokens_to_ids(["<tool_call>", "x", "<|im_start|>"])


def test_a_grammar_that_gets_stuck_fails_only_its_own_sequence(compiler, tokenizer):
    stuck = start(compiler, regex("[0-9]~"), stop_token_ids=frozenset(tokenizer.encode("~")))
    seqs = [stuck, start(compiler, JSON)]
    failed, fine = bound_sampler(seqs, VOCAB)[0].sample(MODEL[:2], seqs).result()
    assert failed.error.code == Code.INVALID_ARGUMENT
    assert fine.error is None and fine.token_ids


@pytest.mark.parametrize(
    ("grammar", "output"),
    [
        (regex("("), []),
        ("{not json", []),
        ("start: <no_such_token>", []),
        (
            "start: "
            + " | ".join(f'"a" r{i}' for i in range(2500))
            + "".join(f'\nr{i}: "b" r{i} | "c"' for i in range(2500)),
            [],
        ),
        (regex("[0-9]+"), [1]),
        (regex("[0-9]+"), [VOCAB - 1]),
    ],
    ids=["regex", "syntax", "token", "too complex", "wrong output", "output past the tokenizer"],
)
def test_bad_grammars_are_refused(compiler, grammar, output):
    with pytest.raises(RequestError) as caught:
        generate(MODEL, start(compiler, grammar, output))
    assert caught.value.code == Code.INVALID_ARGUMENT


def test_a_model_without_a_tokenizer_is_told_so(tmp_path):
    with BlockingCompiler(tmp_path, VOCAB) as compiler, pytest.raises(RequestError, match="needs a tokenizer"):
        start(compiler, JSON)


def test_sequences_at_like_places_share_one_mask_from_step_to_step(compiler, tokenizer):
    params = SamplingParams(grammar=regex("[a-z]+0[1-9]+"))
    request = Request("test", Prompt([5]), params, owner=Owner("other"))  # The default job has used up its processes.
    grammars = [compiler.open(request) for _ in range(3)]

    def masks_after(*letters):
        advance_all(zip(grammars, ([tokenizer.convert_tokens_to_ids(each)] for each in letters), strict=True))
        return [masks[0] for masks in preview_all((grammar, []) for grammar in grammars).values()]

    first, second = masks_after("a", "b", "c"), masks_after("d", "0", "e")
    assert all(mask is first[0] for mask in (*first, second[0], second[2]))
    seven = tokenizer.convert_tokens_to_ids("7")
    assert [has_token(mask.tobytes(), seven) for mask in second] == [False, True, False]
