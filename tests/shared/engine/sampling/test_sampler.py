import random
from dataclasses import replace

import pytest
import torch
from transformers.generation import logits_process as reference

from kvrelay.shared.engine.sampling.hidden_states import LogprobReader
from kvrelay.shared.engine.sampling.logprobs import prompt_logprobs
from kvrelay.shared.errors import Code
from kvrelay.shared.request import SamplingParams
from tests.support.sampling import Seq, bigram_model, bound_sampler, generate, sample_once

VOCAB = 40
MODEL = bigram_model(VOCAB)
PENALIZED = SamplingParams(
    max_tokens=60,
    temperature=0.9,
    top_k=30,
    presence_penalty=0.5,
    frequency_penalty=0.3,
    repetition_penalty=1.3,
    logit_bias={3: 2.0, 4: 4.0},
    min_tokens=25,
    stop_token_ids=frozenset({4}),
    logprobs=2,
)


def exact_probabilities(logits, params):
    scores = logits[None].double() / params.temperature
    if params.top_k:
        scores = reference.TopKLogitsWarper(params.top_k)(None, scores)
    scores = reference.TopPLogitsWarper(params.top_p)(None, scores)
    return reference.MinPLogitsWarper(params.min_p)(None, scores)[0].softmax(-1)


@pytest.mark.parametrize(
    ("varied", "options"),
    [
        ("seed", {"temperature": 1}),
        ("choice", {"temperature": 2}),
        ("position", {"temperature": 0.7}),
        ("seed", {"temperature": 2, "top_k": 5}),
        ("seed", {"temperature": 1.5, "top_p": 0.8}),
        ("seed", {"temperature": 1.5, "min_p": 0.2}),
        ("seed", {"temperature": 3, "top_k": 12, "top_p": 0.7, "min_p": 0.1}),
    ],
)
def test_samples_follow_the_exact_distribution(varied, options):
    count, params, logits = 3000, SamplingParams(**options), MODEL[0]
    if varied == "position":
        tokens, _, _ = generate(logits.expand(VOCAB, -1), Seq(replace(params, max_tokens=count)))
    else:
        tokens = [s.token_ids[0] for s in sample_once(logits, [replace(params, **{varied: i}) for i in range(count)])]
    seen = torch.bincount(torch.tensor(tokens), minlength=VOCAB)
    expected = exact_probabilities(logits, params) * count
    assert seen[expected == 0].sum() == 0
    common = expected >= 5
    assert (seen[common] > 0).all()
    freedom = int(common.sum())
    assert ((seen - expected) ** 2 / expected)[common].sum() < freedom + 4 * (2 * freedom) ** 0.5


@pytest.mark.parametrize(
    "options",
    [{"temperature": 0}, {"temperature": 1e-40}, {"temperature": 2e-5}, {"top_k": 1}, {"top_p": 1e-50}, {"min_p": 1}],
)
def test_extreme_options_are_greedy(options):
    samples = sample_once(MODEL, [SamplingParams(**{"temperature": 1, **options}, seed=2**64 - 1)] * VOCAB)
    assert [sample.token_ids[0] for sample in samples] == MODEL.argmax(-1).tolist()


def test_huge_options_still_sample():
    params = SamplingParams(temperature=1e300, top_k=2**40, repetition_penalty=1e-300)
    assert all(sample.token_ids for sample in sample_once(MODEL, [params] * VOCAB))


@pytest.mark.parametrize(
    "options",
    [
        {"repetition_penalty": 1.8},
        {"repetition_penalty": 0.6, "frequency_penalty": 0.2},
        {"presence_penalty": 1.5},
        {"frequency_penalty": 0.7},
        {"logit_bias": {3: 3.0, 11: -100.0}},
        {"logit_bias": {3: 3.0, 6: 1.0}, "repetition_penalty": 1.5, "presence_penalty": -0.3, "frequency_penalty": 1},
    ],
)
def test_penalties_match_a_plain_reference(options):
    model, params = bigram_model(200), SamplingParams(max_tokens=150, **options)
    tokens = [5, int(model[7].argmax()), 7]
    output, _, _ = generate(model, Seq(params, list(tokens)))
    for _ in range(params.max_tokens):
        repetition = reference.RepetitionPenaltyLogitsProcessor(params.repetition_penalty)
        scores = repetition(torch.tensor([tokens]), model[tokens[-1:]])[0]
        counts = torch.bincount(torch.tensor(tokens[3:], dtype=torch.long), minlength=len(model))
        scores -= params.frequency_penalty * counts + params.presence_penalty * (counts > 0)
        for token, bias in params.logit_bias.items():
            scores[token] += bias
        tokens.append(int(scores.argmax()))
    assert output == tokens[3:]


@pytest.mark.parametrize("min_tokens", [0, 1, 5])
def test_min_tokens_holds_back_stop_tokens(min_tokens):
    model = MODEL.clone()
    model[:, 4] = 50
    output, _, _ = generate(model, Seq(SamplingParams(min_tokens=min_tokens, stop_token_ids=frozenset({4, 10**6}))))
    assert output.index(4) == min_tokens


def test_a_sample_does_not_depend_on_the_batch_or_on_the_rows_last_user():
    params = [replace(PENALIZED, seed=i) if i % 3 else SamplingParams(temperature=2, seed=i) for i in range(VOCAB)]
    logits = MODEL.clone()
    together = sample_once(logits, params)
    assert torch.equal(logits, MODEL)
    sampler, _ = bound_sampler([Seq()], VOCAB)
    for i, each in enumerate(params):
        seq = Seq(each)
        sampler.bind(seq)
        assert sampler.sample(MODEL[i : i + 1], [seq]).result() == [together[i]]


def test_seeds_and_choices_all_differ():
    params = [SamplingParams(temperature=2, seed=seed, choice=i) for seed in (0, 1, 2, 2**32, 2**63) for i in range(4)]
    assert len({tuple(generate(MODEL, Seq(each))[0]) for each in params}) == len(params)


@pytest.mark.parametrize("done", [1, 12, 25])
def test_a_resumed_sequence_goes_on_as_it_would_have(done):
    output, _, _ = generate(MODEL, Seq(PENALIZED))
    assert generate(MODEL, Seq(PENALIZED, [5, 6, 7, *output[:done]]))[0] == output


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("params", [SamplingParams(max_tokens=40, temperature=1), PENALIZED])
def test_drafts_do_not_change_the_output(params, seed):
    params, rng = replace(params, seed=seed), random.Random(seed)
    output, logprobs, steps = generate(MODEL, Seq(params))

    def propose(seq):
        truth = [*output, 0, 0][len(seq.token_ids) - 3 :][: rng.randrange(7)]
        return [token if rng.random() < 0.8 else rng.choice([4, 9]) for token in truth]

    drafted_output, drafted_logprobs, drafted_steps = generate(MODEL, Seq(params), propose)
    assert (drafted_output, drafted_logprobs) == (output, logprobs)
    assert drafted_steps < steps


def test_drafts_in_a_batch_keep_to_their_own_logits():
    best = MODEL.argmax(-1).tolist()
    seqs = [Seq(draft_ids=[best[0], best[1] + 1]), Seq(), Seq(SamplingParams(logprobs=0), draft_ids=[best[4]])]
    sampler, last_tokens = bound_sampler(seqs, VOCAB)
    samples = sampler.sample(MODEL[:6], seqs).result()
    assert [sample.token_ids for sample in samples] == [best[:2], best[3:4], best[4:6]]
    assert last_tokens.tolist() == [best[1], best[3], best[5]]
    assert [each.logprob for each in samples[2].logprobs] == MODEL[4:6].log_softmax(-1).amax(-1).tolist()


@pytest.mark.parametrize("params", [SamplingParams(), SamplingParams(temperature=1, top_p=0.5), PENALIZED])
def test_broken_logits_fail_only_their_own_sequence(params):
    logits = MODEL[:5].clone()
    logits[1, 20], logits[2], logits[3, 20] = torch.nan, -torch.inf, torch.inf
    seqs = [Seq(params) for _ in logits]
    sampler, last_tokens = bound_sampler(seqs, VOCAB)
    samples = sampler.sample(logits, seqs).result()
    assert [(sample.token_ids, sample.error.code) for sample in samples[1:4]] == [([], Code.INTERNAL)] * 3
    assert samples[::4] == sample_once(MODEL[:5], [params] * 5)[::4]
    assert all(0 <= token < VOCAB for token in last_tokens.tolist())


def test_logprobs_are_those_of_the_raw_distribution():
    logits = MODEL[:3].bfloat16()
    params = [replace(PENALIZED, logprobs=top) for top in (None, 0, 3)]
    none, plain, ranked = sample_once(logits, params)
    exact = logits.float().log_softmax(-1)
    assert none.logprobs is None
    assert plain.logprobs[0].logprob == pytest.approx(exact[1, plain.token_ids[0]].item())
    assert plain.logprobs[0].top == []
    assert ranked.logprobs[0].token_id == ranked.token_ids[0]
    assert ranked.logprobs[0].top == [(i, exact[2, i].item()) for i in exact[2].topk(3).indices.tolist()]


def test_prompt_logprobs_take_a_few_rows_at_a_time():
    tokens, sizes = torch.randint(VOCAB, (301,), generator=torch.Generator().manual_seed(0)), []

    def logits_fn(hidden):
        sizes.append(len(hidden))
        return hidden @ MODEL

    scores = prompt_logprobs(torch.eye(VOCAB)[tokens[:-1]], logits_fn, tokens[1:].tolist(), 2)
    exact = MODEL[tokens[:-1]].log_softmax(-1)
    assert [score.logprob for score in scores] == pytest.approx(exact[range(300), tokens[1:]].tolist())
    assert [[token for token, _ in score.top] for score in scores] == exact.topk(2).indices.tolist()
    assert max(sizes) < 300


def test_prompt_logprobs_are_the_same_in_chunks_and_after_a_preemption():
    tokens = torch.randint(VOCAB, (41,), generator=torch.Generator().manual_seed(0))
    reader = LogprobReader(tokens.tolist(), 3)
    for start, end in [(0, 16), (16, 20), (0, 7), (7, 40), (40, 41)]:
        reader.read(MODEL[tokens[start:end]], start, lambda logits: logits)
    assert list(reader.logprobs) == list(prompt_logprobs(MODEL[tokens], lambda logits: logits, tokens[1:].tolist(), 3))


@pytest.mark.parametrize(
    "other",
    [
        Seq(SamplingParams(repetition_penalty=1.2)),
        Seq(SamplingParams(frequency_penalty=0.5)),
        Seq(SamplingParams(logit_bias={3: 2.0})),
        Seq(SamplingParams(min_tokens=4, stop_token_ids=frozenset({3}))),
        Seq(SamplingParams(logprobs=0)),
        Seq(draft_ids=[4]),
    ],
)
def test_records_suffice_only_if_no_sequence_needs_more(other):
    plain = Seq(SamplingParams(temperature=0.7, top_p=0.9))
    sampler, _ = bound_sampler([other, plain], 16)
    assert sampler.records_if_sufficient([plain])["row"].tolist() == [1]
    assert sampler.records_if_sufficient([plain, other]) is None
