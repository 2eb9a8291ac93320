import random

import pytest

from kvrelay.shared.cache.keys import chain_keys, root_key
from kvrelay.shared.offload.forecast import forecast_stored_pages
from kvrelay.shared.request import Prompt, Tier
from tests.support.simulation import PAGE, STATE, Simulation, prompt

LAYOUTS = {"full": (0,), "window": (0, 2 * PAGE), "only windows": (2 * PAGE,), "state": (0, STATE)}


@pytest.mark.parametrize("windows", LAYOUTS.values(), ids=LAYOUTS)
def test_a_forecast_is_what_the_next_request_gets(windows):
    """Chats branch and grow in a small pool, while the store loses pages."""
    rng, sim, chats, num_pulled = random.Random(0), Simulation(60, windows=windows), [prompt(0, 9)], 0
    for turn in range(1, 60):
        earlier = rng.choice(chats)
        tokens = earlier[: rng.choice([12 * PAGE, rng.randrange(1, len(earlier))])] + prompt(turn, rng.randrange(1, 20))
        keys = chain_keys(root_key(b"", Prompt(tokens)), tokens[:-1], PAGE)
        match = sim.engine.cache.match(keys)
        stored = forecast_stored_pages(
            sim.store, sim.layout, keys, device_edge=match.edge, device_depth=match.chain_depth
        )
        seq = sim.generate(tokens, 6)
        assert (seq.sources.device, seq.sources.memory) == (match.edge * PAGE, stored[Tier.MEMORY] * PAGE)
        num_pulled += stored.total()
        chats.append(seq.token_ids)
        del sim.store.pages[rng.choice(list(sim.store.pages))]
        if rng.random() < 0.3:
            sim.allocator.flush()
    assert num_pulled > 10
