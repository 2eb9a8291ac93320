"""The real engine, model and matcher processes, with masks that come late."""

import collections
import dataclasses
import threading

import pytest
import torch
from prometheus_client import CollectorRegistry

from kvrelay.shared.engine.scheduling.sequence import Sequence
from kvrelay.shared.grammar.process import MatcherProcess
from kvrelay.shared.request import FinishReason, Prompt, Request, SamplingParams
from kvrelay.shared.role import Role
from kvrelay.shared.rpc.channel import Dialer
from kvrelay.shared.worker.settings import WorkerSettings
from kvrelay.shared.worker.startup import load_engine
from tests.support.grammars import BlockingCompiler
from tests.support.models import VOCAB_SIZE, tiny_model

PLAIN = SamplingParams(max_tokens=24, temperature=1, seed=1, logprobs=1)
CASES = [
    PLAIN,
    dataclasses.replace(PLAIN, grammar="start: /[0-9]+/", repetition_penalty=1.3),
    dataclasses.replace(PLAIN, grammar="start: /[0-9]+/", temperature=0),
    dataclasses.replace(PLAIN, grammar="start: /(1,2,){4}/"),  # It has drafts when its grammar ends.
    dataclasses.replace(PLAIN, grammar="start: /[0-9]/", max_tokens=1),  # Its grammar ends with its last token.
]


def generate(loaded, compiler):
    """Each case's tokens, logprobs and finish reason."""
    tokens, logprobs, reasons = collections.defaultdict(list), collections.defaultdict(list), {}

    def sink(outputs):
        for handle, output in outputs:
            assert output.error is None
            tokens[handle] += output.token_ids
            logprobs[handle] += [each.logprob for each in output.logprobs]
            if output.finish_reason:
                reasons[handle] = output.finish_reason

    for handle, sampling in enumerate(CASES):
        request = Request("r", Prompt([5, 6, 7]), sampling)
        seq = Sequence(request, loaded.key_space, loaded.settings.page_size, sink, handle)
        seq.grammar = compiler.open(request) if sampling.grammar else None
        loaded.engine.add(seq)
    while len(reasons) < len(CASES):
        loaded.engine.turn()
    return tokens, [each for handle in sorted(logprobs) for each in logprobs[handle]], reasons


@pytest.fixture(params=["off", "ngram"])
def loaded(request):
    settings = WorkerSettings(
        model=str(tiny_model()), device="cpu", page_size=4, kv_cache_tokens=512, speculative=request.param, store="none"
    )
    with torch.enable_grad():  # An engine turns it off for its thread.
        loaded = load_engine(settings, Role.DECODE, Dialer(), CollectorRegistry())
        yield loaded
    loaded.store.close()


def test_late_masks_change_no_output(loaded, monkeypatch):
    step_loop = threading.get_ident()
    with BlockingCompiler(tiny_model(), VOCAB_SIZE) as compiler:
        monkeypatch.setattr(MatcherProcess, "_reports_by", lambda self, deadline: True)
        tokens, logprobs, reasons = generate(loaded, compiler)
        assert reasons[3] is reasons[4] is FinishReason.STOP
        monkeypatch.setattr(MatcherProcess, "_reports_by", lambda self, deadline: threading.get_ident() != step_loop)
        for overlaps in (False, True):
            loaded.engine._runner.is_asynchronous = overlaps
            assert generate(loaded, compiler) == (tokens, pytest.approx(logprobs, abs=1e-4), reasons)
