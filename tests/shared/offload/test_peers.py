"""The real step loop over a simulated device, on two real stores that share no backend."""

import contextlib
import itertools
from types import SimpleNamespace

import pytest

from kvrelay.shared.request import TokenSources
from tests.support.programs import wait_until
from tests.support.simulation import HEADER_BYTES, PAGE, STATE, Simulation, expected_output, layout_of, prompt
from tests.support.store import running_store

LAYERS = {"full": (0,), "windows": (6, 0), "snapshots": (STATE, STATE, 0)}
NAMES = itertools.count()


@pytest.fixture(scope="module")
def stores(tmp_path_factory):
    with contextlib.ExitStack() as exits:
        far, near = (exits.enter_context(running_store(tmp_path_factory.mktemp(name))) for name in ("far", "near"))
        far_client = far.client()
        clients = {"arena": near.client(), "frames": near.client(attach_arena=False)}
        yield SimpleNamespace(far=far_client, clients=clients, peers=(far_client.info.peer_address,))


def served(client, layers, tokens, peers):
    """A new worker's sequence, once it has the right tokens."""
    return Simulation(200, client, windows=layers).generate(tokens, 5, peers=peers)


@pytest.mark.parametrize("path", ["arena", "frames"])
@pytest.mark.parametrize("kind", LAYERS)
def test_a_prompt_in_another_stores_arena_hits_only_if_that_store_is_named(stores, kind, path):
    layers, near = LAYERS[kind], stores.clients[path]
    named, unnamed = (prompt(next(NAMES), 10 * PAGE + 1) for _ in range(2))
    for tokens in (named, unnamed):
        served(stores.far, layers, tokens, ())
    assert served(near, layers, unnamed, ()).sources == TokenSources(computed=41)
    seq = served(near, layers, named, stores.peers)
    assert seq.sources == TokenSources(memory=40, computed=1)
    chain = layout_of(layers).chain
    with near.read([chain.stored_key(key) for key in seq.keys[:10]], chain.format.page_bytes) as pages:
        assert [page.needs_confirming for page in pages] == [False] * 10


def test_a_hand_off_is_pulled_while_prefill_still_computes(stores):
    tokens = prompt(next(NAMES), 12 * PAGE + 1)
    prefill, decode = Simulation(200, stores.far), Simulation(200, stores.clients["arena"])
    seq = decode.add(tokens, 5, held=True, peers=stores.peers)
    for num_pages in (4, 8, 12):
        prefill.add(tokens[: num_pages * PAGE], handoff=True)
        prefill.settle()
        decode.prefetcher.hint(seq, num_pages, 0, num_pages == 12)
        decode.run_until(lambda end=num_pages: decode.engine.cache.match(seq.keys).edge >= end)
    decode.settle()
    assert (decode.tokens(seq), seq.sources) == (expected_output(tokens, 5), TokenSources(handoff=48, computed=1))


def test_a_peers_damaged_page_shortens_the_hit_once(stores):
    tokens, near = prompt(next(NAMES), 10 * PAGE + 1), stores.clients["arena"]
    sim = Simulation(200, stores.far)
    keys, page_bytes = sim.generate(tokens).keys, sim.layout.chain.format.page_bytes
    with stores.far.read(keys[6:7], page_bytes) as [page]:
        page.data[HEADER_BYTES] ^= 1
    assert served(near, (0,), tokens, stores.peers).sources == TokenSources(memory=24, computed=17)
    assert near.was_damaged(keys[6])
    wait_until(lambda: stores.far.exists(keys).count == 6, "the source to drop its copies")
    assert served(stores.far, (0,), tokens, (near.info.peer_address,)).sources == TokenSources(memory=40, computed=1)
