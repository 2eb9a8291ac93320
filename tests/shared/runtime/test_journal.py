import random

from kvrelay.shared.runtime.journal import Cursor, Journal


def test_a_reader_gets_every_item_in_order_or_is_told_of_the_gap():
    rng, journal, weights = random.Random(0), Journal(50), []
    cursor, expected, num_gaps = journal.end, 0, 0
    for _ in range(500):
        for _ in range(rng.randrange(8)):
            weights.append(rng.randint(1, 9))
            journal.append(len(weights) - 1, weights[-1])
        excerpt = journal.read(cursor, rng.randint(1, 40))
        assert excerpt.follows_gap == (sum(weights[expected:]) > 50)
        if excerpt.follows_gap:
            expected = next(index for index in range(expected, len(weights)) if sum(weights[index:]) <= 50)
            num_gaps += 1
        assert excerpt.items == list(range(expected, expected + len(excerpt.items)))
        assert excerpt.items or expected == len(weights)
        cursor, expected = excerpt.cursor, expected + len(excerpt.items)
    assert 0 < num_gaps < 250


def test_the_cursor_of_another_journal_begins_at_the_oldest_item():
    earlier, journal = Journal(9), Journal(9)
    for each in (earlier, journal):
        each.append("a")
    for cursor in (Cursor(), earlier.end):
        assert journal.read(cursor, 9) == (["a"], journal.end, True)
    assert journal.read(journal.end, 9) == ([], journal.end, False)
