import random
from dataclasses import replace

import pytest

from kvrelay.shared.request import Adapter, Owner, Prompt, Request, SamplingParams
from kvrelay.shared.rpc.submissions import SubmissionReader, SubmissionWriter
from kvrelay.v1.worker_pb2 import DecodeRequest


def apply(reader, message):
    message = DecodeRequest.FromString(message.SerializeToString())
    for prompt in message.prompts:
        reader.define_prompt(prompt)
    for rules in message.rules:
        reader.define_rules(rules)
    requests = [reader.read(submission) for submission in message.submissions]
    for released_id in message.released_ids:
        reader.release(released_id)
    return requests


def test_what_prompts_and_choices_share_is_sent_once():
    bias, writer, message = dict.fromkeys(range(4096), 1.5), SubmissionWriter(), DecodeRequest()
    for number in range(32):
        prompt = Prompt([number] * 1000)
        sampling = SamplingParams(logit_bias=bias, stop_token_ids=frozenset(range(1024)), grammar="g" * 100_000)
        for choice in range(128):
            request = Request("r", prompt, replace(sampling, choice=choice))
            writer.write(message, request, number * 128 + choice, hold=False)
    assert (len(message.prompts), len(message.rules), len(message.submissions)) == (32, 1, 4096)
    assert message.ByteSize() < 500_000


@pytest.mark.parametrize("seed", range(10))
def test_requests_arrive_whole_and_definitions_last_as_long_as_their_sequences(seed):
    rng, writer, reader = random.Random(seed), SubmissionWriter(), SubmissionReader()
    prompts = [Prompt([1]), Prompt([1], b"salt"), Prompt([2, 3], adapter=Adapter("id", "path"))]
    biases = [{}, {1: 0.1}, {1: -0.1, 7: 100.0}]
    live, sent, received, message = [], [], [], DecodeRequest()
    for handle in range(200):
        sampling = SamplingParams(
            logit_bias=rng.choice([*biases, {handle: 1.0}]),
            stop_token_ids=frozenset(rng.sample(range(3), rng.randrange(2))),
            grammar=rng.choice(["", "g"]),
            logprobs=rng.choice([None, 0, 5]),
            seed=rng.getrandbits(64),
        )
        prompt = rng.choice([*prompts, Prompt([handle])])
        sent.append(Request("r", prompt, sampling, -1, [handle], "parent", Owner("ann", 0.5, 2**64 - 1)))
        writer.write(message, sent[-1], handle, hold=False)
        live.append(handle)
        while live and (rng.random() < 0.5 or handle == 199):
            message.released_ids.extend(writer.forget(live.pop(rng.randrange(len(live)))))
        if rng.random() < 0.3 or handle == 199:
            received += apply(reader, message)
            message = DecodeRequest()
    assert received == sent
    assert len(reader) == 0
