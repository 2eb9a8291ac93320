from types import SimpleNamespace

from kvrelay.shared.engine.execution import threads
from tests.support.models import tiny_model
from tests.support.steps import Stepper, load


def test_it_halves_its_threads_while_others_use_the_cores(monkeypatch):
    clock, chosen = SimpleNamespace(now=0.0, spare=0.0), []
    monkeypatch.setattr(threads, "time", SimpleNamespace(monotonic=lambda: clock.now))
    monkeypatch.setattr(threads, "_spare_seconds", lambda: clock.spare)
    monkeypatch.setattr(threads, "torch", SimpleNamespace(get_num_threads=lambda: 8, set_num_threads=chosen.append))
    share = threads.ThreadShare()
    for spare_cores in (7.5, 4, 1, 8, 8):
        clock.now, clock.spare = clock.now + 1, clock.spare + spare_cores
        share.adjust()
    assert chosen == [4, 8]


def test_a_step_adjusts_its_threads_before_it_starts_and_before_each_layer(monkeypatch):
    calls = []
    monkeypatch.setattr(threads.ThreadShare, "adjust", lambda share: calls.append(share))
    decoder = load(tiny_model("llama"))
    Stepper(decoder).step([(0, [5, 6, 7], 1)])
    assert len(calls) == 1 + len(decoder.layers)
