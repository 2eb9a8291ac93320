import pytest

from kvrelay.services.tokenizer import limits
from kvrelay.shared.errors import RequestError
from tests.support.formats import TEMPLATES
from tests.support.scripted_door import scripted_door

HI = [{"role": "user", "content": "Hi"}]


async def test_a_requests_sequences_share_one_filter_and_others_have_none():
    async with scripted_door(TEMPLATES["hermes"] + "{# <think> #}") as door:
        await door.grpc.generate_batch([HI, HI], bad_words=["no"], thinking_budget=3, max_tokens=1)
        await door.grpc.generate("A text cannot think.", thinking_budget=3, max_tokens=1)
        first, second, third = (request.sampling.token_filter for request in door.fleet.requests)
        assert first is second and first.thinking.max_tokens == 3 and third is None


async def test_limits_are_refused_by_name(monkeypatch):
    monkeypatch.setattr(limits, "MAX_BAD_WORD_TOKENS", 20)
    monkeypatch.setattr(limits, "MAX_BATCH_FILTER_BYTES", 10)
    async with scripted_door() as door:
        for options, reason in [
            ({"allowed_token_ids": [10**6]}, "allowed_token_ids has the token id"),
            ({"bad_words": [""]}, "bad_words must have 1 to 128"),
            ({"bad_words": ["x" * 129]}, "bad_words must have 1 to 128"),
            ({"bad_words": ["x" * 30]}, "bad_words has .* tokens"),
            ({"allowed_token_ids": [1]}, "bytes of allowed ids"),
        ]:
            with pytest.raises(RequestError, match=reason):
                await door.grpc.generate("a", **options)
        assert not door.fleet.requests
