import dataclasses
import random
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from kvrelay.shared.engine.scheduling.plan import StepPlan
from kvrelay.shared.parallel.pipe import RankPipe
from kvrelay.shared.parallel.steps import pack_plan, unpack_plan


def random_plan(rng):
    def values():
        return [rng.randrange(-1, 2**31) for _ in range(rng.choice([0, 0, 1, 7, 30_000]))]

    lists = {field.name: values() for field in dataclasses.fields(StepPlan)}
    return StepPlan(**lists | {"num_decodes": rng.randrange(512)})


def test_plans_and_other_messages_arrive_whole_and_in_order():
    rng = random.Random(0)
    plans = [StepPlan(), *(random_plan(rng) for _ in range(6))]  # some larger than the socket's buffer
    ours, theirs = socket.socketpair()

    def send():
        with theirs:
            for number, plan in enumerate(plans):
                RankPipe(theirs).send_bytes(pack_plan(plan))
                RankPipe(theirs).send(number=number, sums=[-(2**63), None], path="é\n")

    with ThreadPoolExecutor() as pool, ours:
        pool.submit(send)
        for number, plan in enumerate(plans):
            assert unpack_plan(RankPipe(ours).receive()) == plan
            assert RankPipe(ours).receive() == {"number": number, "sums": [-(2**63), None], "path": "é\n"}
        with pytest.raises(ConnectionError):
            RankPipe(ours).receive()


def test_a_message_cut_short_is_an_error():
    ours, theirs = socket.socketpair()
    with theirs:
        theirs.sendall(pack_plan(StepPlan(rows=[1]))[:-1])
    with ours, pytest.raises(ConnectionError):
        RankPipe(ours).receive()
