"""A Fleet in front of fake workers."""

import contextlib
import random

from prometheus_client import CollectorRegistry

from kvrelay.services.tokenizer.fleet import Fleet, FleetSettings, State
from kvrelay.shared.request import Owner, Prompt, Request, SamplingParams
from kvrelay.shared.rpc.channel import Dialer
from tests.support.fake_workers import KIND, VOCAB_SIZE, until


def tokens(count, seed=0):
    return random.Random(seed).choices(range(VOCAB_SIZE), k=count)


def request(token_ids=(1, 2, 3), max_tokens=10, *, tenant="", weight=1.0, job=0, priority=0, **sampling):
    prompt, params = Prompt(list(token_ids)), SamplingParams(max_tokens=max_tokens, **sampling)
    return Request("request", prompt, params, priority, owner=Owner(tenant, weight, job))


async def read(generation, count=None):
    """The outputs up to the end, or until they hold `count` tokens."""
    outputs = [await generation.next()]
    while not outputs[-1].finish_reason and (count is None or len(token_ids(outputs)) < count):
        outputs.append(await generation.next())
    return outputs


def token_ids(outputs):
    return [token_id for output in outputs for token_id in output.token_ids]


class Rig(Fleet):
    def __init__(self, fakes, **settings):
        names = {role: tuple(f.address for f in fakes if f.info.role == role) for role in ("prefill", "decode")}
        self.registry = CollectorRegistry()
        super().__init__(FleetSettings(**names | settings), Dialer(), self.registry, kind=KIND)

    def metric(self, name, **labels):
        return self.registry.get_sample_value("kvrelay_" + name, labels)

    def worker(self, fake):
        return next((worker for worker in self.workers() if worker.address == fake.address), None)

    async def until_state(self, fake, state):
        await until(lambda: self.worker(fake) and self.worker(fake).state is State(state))

    async def run(self, request):
        """Reads one request to its end, and returns its trail."""
        (generation,) = self.submit([request])
        await read(generation)
        return generation.trail


@contextlib.asynccontextmanager
async def fleet_of(*fakes, wait=True, **settings):
    """On leaving, checks that the fleet holds nothing of the requests that have ended."""
    for fake in fakes:
        await fake.start()
    fleet = Rig(fakes, **settings)
    try:
        await fleet.start()
        await until(lambda: fleet.ready or not wait)
        yield fleet
        assert not any(fleet.metric("queue_depth", queue=name) for name in ("decode", "no_worker", "paused", "prefill"))
        assert not any(worker.own_requests or worker.own_backlog_tokens for worker in fleet.workers())
    finally:
        await fleet.close()
        for fake in fakes:
            await fake.die()
