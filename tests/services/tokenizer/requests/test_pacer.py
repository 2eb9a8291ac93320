import asyncio

from kvrelay.services.tokenizer.requests import pacer


async def test_only_a_long_round_is_followed_by_a_pause(monkeypatch):
    now = 0.0
    monkeypatch.setattr(pacer, "monotonic", lambda: now)
    pace = pacer.Pacer()
    assert pace.may_write()
    await asyncio.sleep(0)
    assert pace.may_write()
    now += 60
    assert pace.may_write()  # a round is never cut short
    await asyncio.sleep(0)
    assert not pace.may_write()
    await asyncio.wait_for(pace.resumed.wait(), 30)
    assert pace.may_write()
