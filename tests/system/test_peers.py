"""Two stores with a secret and no common backend. A hybrid's KV and snapshots cross from one rank to two."""

from kvrelay import Client
from kvrelay.shared.request import TokenSources
from kvrelay.shared.rpc.channel import SECRET_HEADER, Dialer
from kvrelay.v1.cache_store_pb2 import FlushTierRequest
from kvrelay.v1.cache_store_pb2_grpc import CacheStoreServiceStub
from tests.support.models import reference_greedy, tiny_model
from tests.support.programs import wait_until
from tests.support.prompts import greedy, random_prompt
from tests.support.stack import Stack, flush_devices

SECRET = "a-secret"


def test_a_hand_off_and_a_later_hit_cross_stores_and_a_frozen_peer_is_a_miss(tmp_path):
    secret = ["--service-secret", SECRET]
    stack = Stack(tiny_model("qwen3_5"), tmp_path, worker_args=secret, door_args=secret, store_args=secret)
    near, far = stack.store, stack.add_store("--backend", (tmp_path / "far").as_uri())
    stack.prefills[0].args += ["--store", far.address]
    stack.decodes[0].args += ["--tp-size", "2"]
    stack.door.args += ["--cross-store-handoff", "always"]
    prompt = random_prompt(0, 601)
    expected = reference_greedy(stack.model, prompt, 8)

    def sources():
        answer = greedy(client, prompt)
        assert answer.token_ids == expected
        return answer.usage.sources

    def pulled_bytes():
        return near.metric("kvrelay_store_transfer_bytes_total", path="peer", direction="read")

    def leave_only_the_far_store():
        stack.assert_clean()
        flush_devices(stack)
        dialer = Dialer(metadata=((SECRET_HEADER, SECRET),))
        with dialer.channel(near.address) as channel:
            for tier in ("STORE_TIER_MEMORY", "STORE_TIER_BACKEND"):
                CacheStoreServiceStub(channel).FlushTier(FlushTierRequest(tier=tier), metadata=dialer.metadata)

    with stack, Client(stack.door.address) as client:
        assert sources() == TokenSources(handoff=592, computed=9)
        assert (handed_bytes := pulled_bytes()) > 0

        leave_only_the_far_store()
        assert sources() == TokenSources(memory=592, computed=9)
        assert pulled_bytes() == 2 * handed_bytes

        leave_only_the_far_store()
        far.freeze()
        assert sources() == TokenSources(computed=601)
        wait_until(lambda: near.metric("kvrelay_store_peer_failures_total"), "the peer to count as failed")
        far.thaw()
        stack.assert_clean()
