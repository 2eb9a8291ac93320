from types import SimpleNamespace

from kvrelay.shared.engine.execution import threads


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
