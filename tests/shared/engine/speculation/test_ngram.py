import random
import weakref

from kvrelay.shared.engine.speculation.ngram import FIRST_DRAFT, MAX_DRAFT, MAX_MATCH, MIN_MATCH, NgramProposer


class Seq:
    has_output = True

    def __init__(self, token_ids):
        self.token_ids = token_ids


def test_proposals_match_a_plain_search_as_the_sequence_grows():
    rng, proposer, seq, hits = random.Random(0), NgramProposer(), Seq([]), 0
    for _ in range(200):
        seq.token_ids += rng.choices([0, 0xD800, 151_000], k=rng.randint(1, 2))
        tokens = seq.token_ids
        sizes = range(MIN_MATCH, MAX_MATCH + 1)
        matches = [(n, end) for n in sizes for end in range(n, len(tokens)) if tokens[end - n : end] == tokens[-n:]]
        expected = (tokens[max(matches)[1] :] * 3)[:3] if matches else []
        assert proposer.propose([seq])[0][:3] == expected
        hits += bool(expected)
    assert 0 < hits < 200


def test_it_knows_one_token_ahead_when_it_will_have_nothing():
    rng, proposer, seq, refusals = random.Random(0), NgramProposer(), Seq([0]), 0
    for _ in range(300):
        may_propose = proposer.may_propose([seq])
        now = proposer.propose([seq])[0][:3]
        seq.token_ids.append(rng.randrange(8))
        assert may_propose or not (now or proposer.propose([seq])[0][:3])
        refusals += not may_propose
    assert 0 < refusals < 300


def test_drafts_lengthen_while_accepted_and_become_rare_while_rejected():
    proposer, seq = NgramProposer(), Seq([1] * 10)

    def run(steps, accepted):
        lengths = []
        for _ in range(steps):
            lengths.append(len(proposer.propose([seq])[0]))
            seq.token_ids += [1] * (1 + accepted * lengths[-1])
            proposer.observe(seq, lengths[-1], accepted * lengths[-1])
        return lengths

    lengths = run(4, True)
    assert lengths[0] < lengths[-1] == MAX_DRAFT
    assert sum(map(bool, run(300, False))) < 15
    assert proposer.propose([Seq([1] * 10)]) == [[1] * FIRST_DRAFT]
    assert run(80, True)[-1] == MAX_DRAFT


def test_large_batches_do_not_draft():
    assert NgramProposer().may_propose([Seq([1] * 10)])
    assert not NgramProposer().may_propose([Seq([1] * 10)] * 256)


def test_a_finished_sequence_is_not_kept():
    proposer, seq = NgramProposer(), Seq([1, 2, 3])
    proposer.propose([seq])
    proposer.ended(seq)
    alive = weakref.ref(seq)
    del seq
    assert alive() is None
