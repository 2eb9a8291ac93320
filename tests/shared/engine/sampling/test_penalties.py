import math
import random
from dataclasses import replace

import numpy as np
import pytest

from kvrelay.shared.engine.sampling.penalties import InitialTables, Penalties
from kvrelay.shared.request import SamplingParams

VOCAB = 120


def expected_rows(params, output):
    rows = np.zeros(VOCAB, np.float32)
    for token_id in range(VOCAB):
        count, offset = output.count(token_id), params.logit_bias.get(token_id, 0.0)
        if count:
            offset -= params.presence_penalty + params.frequency_penalty * count
        if token_id in params.stop_token_ids and len(output) < params.min_tokens:
            offset = -math.inf
        rows[token_id] = offset
    return rows


def dense_rows(table):
    rows = np.zeros(VOCAB, np.float32)
    if table is not None:
        assert len(set(table[:, 0])) == len(table)
        rows[table[:, 0].astype(int)] = table[:, 1]
    return rows


@pytest.mark.parametrize("seed", range(24))
def test_choices_that_share_a_table_each_get_their_own_adjustments(seed):
    rng = random.Random(seed)

    def tokens(most):
        return rng.choices(range(VOCAB), k=rng.randrange(most))

    params = SamplingParams(
        presence_penalty=rng.choice([0, 0, 0.4]),
        frequency_penalty=rng.choice([0, 0, 0.1]),
        logit_bias={token_id: rng.uniform(-5, 5) for token_id in tokens(rng.choice([1, 30]))},
        stop_token_ids=frozenset([*tokens(9), 10**6]),
        min_tokens=rng.choice([0, 20]),
    )
    prompt, initial_tables = [3, *tokens(20)], InitialTables(VOCAB)
    choices = [(Penalties(params, len(prompt), initial_tables.get(params)), []) for _ in range(2)]
    for _ in range(40):
        penalties, output = rng.choice(choices)
        drafts = tokens(4)
        for count, table in enumerate(penalties.adjustments(prompt + output, drafts)):
            assert np.array_equal(dense_rows(table), expected_rows(params, output + drafts[:count]))
        output += tokens(rng.choice([2, 2, 30]))


def test_a_bias_is_one_table_for_all_prompts_and_choices():
    params, initial_tables = SamplingParams(logit_bias=dict.fromkeys(range(VOCAB), 1.0)), InitialTables(VOCAB)
    tables = []
    for choice in range(20):
        own = replace(params, choice=choice)
        tables += Penalties(own, 1, initial_tables.get(own)).adjustments([choice, 5], [6])
    assert all(table is tables[0] for table in tables)
    assert initial_tables.get(replace(params, logit_bias={1: 2.0})).table.tolist() == [[1, 2]]
