import itertools
import random
from types import SimpleNamespace

import pytest

from kvrelay.shared.engine.scheduling.prefix_groups import PrefixGroups
from kvrelay.shared.kernels.batch import PrefixSharing
from tests.support.simulation import EAGER_SHARING, PAGE, STATE, Simulation, expected_output, prompt

METRIC = "kvrelay_shared_prefix_tokens_total"
ANY = PrefixSharing(min_length=2, max_groups=100)


class Running:
    """A sequence with pages of one token. Each page is named by the path that leads to it, as in a tree."""

    def __init__(self, path, depth=None):
        self.pages = [tuple(path[: index + 1]) for index in range(len(path))]
        self.num_prompt_tokens = len(path)
        node = SimpleNamespace(depth=len(path) if depth is None else depth)
        self.allocation = SimpleNamespace(chain=SimpleNamespace(pages=self.pages), node=node)


def groups_of(arrangement):
    triples = zip(*[iter(arrangement.prefix_groups)] * 3, strict=True)
    return [(arrangement.seqs[first : first + count], length) for first, count, length in triples]


def started(seqs, sharing=ANY):
    groups = PrefixGroups(sharing, page_size=1)
    for seq in seqs:
        groups.update(seq)
    return groups


def sizes(paths, sharing=ANY):
    seqs = [Running(path) for path in paths]
    return [(len(members), length) for members, length in groups_of(started(seqs, sharing).arrange(seqs))]


@pytest.mark.parametrize("seed", range(20))
def test_groups_share_their_pages_and_do_not_depend_on_the_history(seed):
    rng, running, groups, num_groups = random.Random(seed), [], started([]), 0
    for _ in range(150):
        if (action := rng.random()) < 0.45 or not running:
            stem = list(rng.choice(running).pages[-1][: rng.randrange(20)]) if running else []
            path = stem + rng.choices(range(3), k=rng.randint(1, 6))
            running.append(Running(path, rng.choice([len(path), rng.randint(0, len(path))])))
            groups.update(running[-1])
        elif action < 0.7:
            seq = rng.choice(running)
            seq.allocation.node.depth = len(seq.pages)
            groups.update(seq)
        else:
            groups.remove(running.pop(rng.randrange(len(running))))
        streams = [seq for seq in running if rng.random() < 0.9]
        arrangement = groups.arrange(streams)
        assert sorted(arrangement.seqs, key=id) == sorted(streams, key=id)
        found = groups_of(arrangement)
        for members, length in found:
            assert len(members) > 1
            assert ANY.min_length <= length <= min(seq.allocation.node.depth for seq in members)
            assert all(seq.pages[:length] == members[0].pages[:length] for seq in members)
        grouped = [seq for members, _ in found for seq in members]
        assert len(set(grouped)) == len(grouped)
        left = [seq for seq in streams if seq not in grouped and seq.allocation.node.depth >= ANY.min_length]
        assert all(one.pages[:2] != other.pages[:2] for one, other in itertools.combinations(left, 2))
        afresh = groups_of(started(rng.sample(running, len(running))).arrange(streams))
        assert {(frozenset(seqs), length) for seqs, length in found} == {(frozenset(seqs), n) for seqs, n in afresh}
        num_groups += len(found)
    assert num_groups
    for seq in running:
        groups.remove(seq)
    assert not groups._families


def test_a_long_prefix_of_a_few_is_grouped_apart_and_a_slightly_longer_one_is_not():
    system, others = [0] * 10, [[0] * 10 + [own] for own in (1, 2, 3)]
    assert sizes([*others, *[system + [9] * 50] * 2]) == [(2, 60), (3, 10)]
    assert sizes([*others, *[system + [9] * 2] * 2]) == [(5, 10)]


def test_groups_are_formed_only_where_they_pay():
    paths = [[0] * 10] * 3 + [[1] * 4] * 2 + [[2] * 10]
    assert sizes(paths, ANY._replace(min_saved_tokens=12, min_saved_per_stream=2)) == [(3, 10), (2, 4)]
    assert sizes(paths, ANY._replace(min_saved_tokens=13, min_saved_per_stream=2)) == []
    for limit in ({"min_length": 5}, {"max_groups": 1}, {"min_saved_per_group": 5}):
        assert sizes(paths, ANY._replace(**limit)) == [(3, 10)]
    assert sizes(paths, None) == []


def test_the_same_streams_are_not_grouped_again():
    seqs = [Running([0, 0, own]) for own in range(3)]
    groups = started(seqs)
    assert groups.arrange(seqs) is groups.arrange(seqs.copy())
    assert groups.arrange(seqs[1:]).prefix_groups == [0, 2, 2]


@pytest.mark.parametrize("windows", [(0,), (6, 0), (STATE, 0)], ids=str)
def test_prompts_that_arrive_together_are_grouped_with_their_own_kind(windows):
    sim = Simulation(512, windows=windows, sharing=EAGER_SHARING)
    prompts = [[*prompt(index % 2, 8 * PAGE), index, 7] for index in range(6)] + [prompt(2, 8 * PAGE)]
    seqs = [sim.add(tokens, 12) for tokens in prompts]
    sim.settle()
    assert [sim.tokens(seq) for seq in seqs] == [expected_output(tokens, 12) for tokens in prompts]
    assert [0, 3, 8 * PAGE, 3, 3, 8 * PAGE] in [plan.prefix_groups for plan in sim.device.plans]
    assert sim.metric(METRIC) == sum(plan.num_shared_tokens for plan in sim.device.plans) > 4 * 8 * PAGE


@pytest.mark.parametrize(("windows", "cacheable"), [((9,), True), ((0,), False)])
def test_windows_and_uncached_prompts_are_not_grouped(windows, cacheable):
    sim = Simulation(512, windows=windows, sharing=EAGER_SHARING)
    for _ in range(3):
        sim.add(prompt(0, 8 * PAGE + 1), 12, cacheable=cacheable)
    sim.settle()
    assert sim.metric(METRIC) == 0


def test_equal_tokens_in_other_pages_are_not_shared():
    """A prefix that may hold NaN is forgotten, and whoever comes later must not read it."""
    sim, tokens = Simulation(512, sharing=EAGER_SHARING), prompt(0, 8 * PAGE + 1)
    first = sim.add(tokens, 40)
    sim.run_until(lambda: sim.tokens(first))
    sim.engine.cache.forget(first.allocation)
    for _ in range(2):
        sim.add(tokens, 8)
    sim.settle()
    assert {tuple(plan.prefix_groups) for plan in sim.device.plans} == {(), (0, 2, 8 * PAGE)}
