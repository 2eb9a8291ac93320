from kvrelay.services.tokenizer.requests.first_token import first_token_fields
from kvrelay.shared.request import Timing


def parts(*args):
    return {name.removesuffix("_seconds"): seconds for name, seconds in first_token_fields(*args).items()}


def test_what_the_workers_do_not_account_for_is_dispatch():
    found = parts(1.0, 0.1, Timing(queue=0.2, prefill=0.4, pull=0.05, decode=9))
    assert found == {"ttft": 1.0, "prepare": 0.1, "queue": 0.2, "pull": 0.05, "prefill": 0.4, "dispatch": 0.25}


def test_a_prefill_call_that_began_before_the_request_counts_only_from_then():
    found = parts(1.0, 0.1, Timing(queue=0.2, prefill=5.0))
    assert found == {"ttft": 1.0, "prepare": 0.1, "queue": 0.2, "pull": 0, "prefill": 0.7, "dispatch": 0}
