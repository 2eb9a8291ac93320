"""The ids of responses and their items. An item's id holds its response's, so that the item can be found again."""

import re
import secrets

_RESPONSE_ID = re.compile(r"resp_[0-9a-f]{32}")
_OUTPUT_ID = re.compile(r"[a-z]+_([0-9a-f]{32})([0-9a-f]{6})")
_PREFIXES = {"message": "msg", "reasoning": "rs", "function_call": "fc", "custom_tool_call": "ctc"}


def new_response_id() -> str:
    """The id owes nothing to the request's id, which a client may choose and so repeat."""
    return "resp_" + secrets.token_hex(16)


def is_response_id(text: str) -> bool:
    return bool(_RESPONSE_ID.fullmatch(text))


def output_id(response_id: str, item_type: str, place: int) -> str:
    return f"{_PREFIXES[item_type]}_{response_id.removeprefix('resp_')}{place:06x}"


def input_id(response_id: str, item_type: str, place: int) -> str:
    """The id of an input item that came without an id of its own."""
    return f"{_PREFIXES.get(item_type, 'item')}_{response_id.removeprefix('resp_')}in{place}"


def locate_output(item_id: str) -> tuple[str, int] | None:
    """The response and the place that `output_id` was given, or None if that did not make the id."""
    match = _OUTPUT_ID.fullmatch(item_id)
    return (f"resp_{match[1]}", int(match[2], 16)) if match else None
