"""The engine's features through real processes, against transformers."""

import dataclasses
import shutil

import pytest

from kvrelay import Client
from kvrelay.shared.errors import Code, RequestError
from kvrelay.shared.request import TokenSources
from tests.support.models import reference_greedy, reference_logprobs, tiny_model
from tests.support.prompts import at_once, greedy, random_prompt
from tests.support.stack import PAGE_SIZE, Stack


@pytest.fixture(scope="module")
def cramped(tmp_path_factory):
    """A pool of 1,024 tokens, with drafts on."""
    args = ["--kv-cache-tokens", 1024, "--speculative", "ngram"]
    with Stack(tiny_model(), tmp_path_factory.mktemp("cramped"), prefill=0, worker_args=args) as stack:
        yield stack


def test_sixteen_requests_that_outgrow_the_pool_together_all_come_out_the_same(cramped, stack):
    prompts = [random_prompt(seed, 2 * PAGE_SIZE - 1) for seed in range(16)]
    options = {"max_tokens": 90, "ignore_eos": True, "seed": 7, "frequency_penalty": 0.3}
    with Client(cramped.door.address) as client, Client(stack.door.address) as roomy:
        for temperature in (0, 0.9):
            answers = client.generate_batch(prompts, temperature=temperature, **options)
            expected = roomy.generate_batch(prompts, temperature=temperature, **options)
            assert [answer.token_ids for answer in answers] == [answer.token_ids for answer in expected]
    assert cramped.decodes[0].metric("kvrelay_retractions_total") > 0
    cramped.assert_clean()


def test_what_can_never_fit_is_refused_and_what_just_fits_is_served(cramped):
    with Client(cramped.door.address) as client:
        with pytest.raises(RequestError, match="1024") as refusal:
            greedy(client, random_prompt(0, 1000), 25)
        assert refusal.value.code == Code.INVALID_ARGUMENT
        assert len(greedy(client, random_prompt(0, 1000), 24).token_ids) == 24


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 0, "logit_bias": dict.fromkeys((70, 71), 30)},
        {"temperature": 0.8, "seed": 3, "logit_bias": {70: 30, 71: 29}, "logprobs": 2},
        {"temperature": 0, "regex": "(abcd efgh ){12}[0-9]{4}"},
        {"temperature": 0, "regex": "(abcd efgh ){12}!(abcd efgh ){12}", "stop": "!abcd ef"},
    ],
    ids=["greedy", "sampled", "grammar", "stop"],
)
def test_drafts_change_no_token(cramped, stack, options):
    [worker] = cramped.decodes
    before = worker.metric("kvrelay_draft_tokens_total", result="accepted")
    with Client(cramped.door.address) as drafting, Client(stack.door.address) as plain:
        drafted, expected = (client.generate("Count.", max_tokens=300, **options) for client in (drafting, plain))
    assert (drafted.token_ids, drafted.text) == (expected.token_ids, expected.text)
    assert drafted.finish_reason == expected.finish_reason
    assert worker.metric("kvrelay_draft_tokens_total", result="accepted") > before
    cramped.assert_clean()


def test_equal_requests_compute_their_prompt_once_and_one_may_finish_early(stack):
    prompt, workers = random_prompt(77, 1500), [*stack.prefills, *stack.decodes]

    def computed():
        return sum(worker.metric("kvrelay_prompt_tokens_total", source="computed") for worker in workers)

    before = computed()
    with Client(stack.door.address) as client:
        short, long = at_once(lambda max_tokens: greedy(client, prompt, max_tokens), [1, 30])
    assert short.token_ids + long.token_ids[1:] == long.token_ids == reference_greedy(tiny_model(), prompt, 30)
    assert computed() - before == 1500 + 1500 % PAGE_SIZE


def test_a_scrape_just_after_a_burst_agrees_with_the_answers(stack):
    [decode], sources = stack.decodes, [field.name for field in dataclasses.fields(TokenSources)]

    def counters():
        prompt_tokens = [decode.metric("kvrelay_prompt_tokens_total", source=source) for source in sources]
        store_hits = stack.store.metric("kvrelay_store_hits_total")
        return [*prompt_tokens, decode.metric("kvrelay_generation_tokens_total"), store_hits]

    prompts = [random_prompt(780 + index, length) for index, length in enumerate([5, 70, 600, 900])]
    with Client(stack.door.address) as client:
        for is_warm in (False, True):
            stack.assert_clean()
            before = counters()
            usages = [answer.usage for answer in at_once(lambda prompt: greedy(client, prompt), prompts)]
            assert decode.metric("kvrelay_num_requests_running") == decode.metric("kvrelay_num_requests_waiting") == 0
            *prompt_tokens, generated, store_hits = (now - then for now, then in zip(counters(), before, strict=True))
            assert prompt_tokens == [sum(getattr(usage.sources, source) for usage in usages) for source in sources]
            assert generated == 8 * len(prompts)
            assert [usage.cached_tokens for usage in usages] == ([0, 64, 592, 896] if is_warm else [0] * 4)
            assert is_warm or store_hits == 0  # though two of them were handed over


def test_fp8_pages_are_half_of_float16s_and_come_back_from_the_store(tmp_path):
    prompt, args = random_prompt(0, 601), ["--kv-cache-dtype", "fp8"]
    with Stack(tiny_model(), tmp_path, worker_args=args) as stack, Client(stack.door.address) as client:
        answer = greedy(client, prompt, 20, logprobs=0)
        pulled = stack.decodes[0].metric("kvrelay_transfer_bytes_total", direction="pull")
    assert answer.usage.sources.handoff == 592
    assert pulled == 37 * (256 + 6 * 2 * 2 * PAGE_SIZE * 16)  # a header, and one byte a value
    reference = reference_logprobs(tiny_model(), prompt + answer.token_ids)[600:]
    errors = [abs(score.logprob - row[score.token_id]) for score, row in zip(answer.logprobs, reference, strict=False)]
    assert 0 < sum(errors) / len(errors) < 0.25


def test_nan_logits_fail_their_own_request_only(tmp_path):
    from safetensors.torch import load_file, save_file

    model = shutil.copytree(tiny_model(), tmp_path / "model")
    weights = load_file(model / "model.safetensors")
    weights["model.embed_tokens.weight"][2] = float("nan")
    save_file({name: weight.clone() for name, weight in weights.items()}, model / "model.safetensors")
    sound = random_prompt(0, 70)
    with Stack(model, tmp_path, prefill=0) as stack, Client(stack.door.address) as client:

        def attempt(prompt):
            try:
                return client.generate(prompt, max_tokens=8, temperature=0, logit_bias={2: -100}).token_ids
            except RequestError as error:
                return error.code

        poisoned = [*sound[:40], 2, *sound[40:]]
        expected = reference_greedy(tiny_model(), sound, 8)
        assert at_once(attempt, [poisoned, random_prompt(1, 70)])[0] == Code.INTERNAL
        stack.assert_clean()
        assert attempt(sound) == expected  # it shares the poisoned prompt's first pages
