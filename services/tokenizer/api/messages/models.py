"""The fields that Anthropic's clients expect of /v1/models, beside OpenAI's."""

from datetime import UTC, datetime
from typing import Any


def anthropic_card(name: str, created: int, max_len: int) -> dict[str, Any]:
    return {
        "type": "model",
        "display_name": name,
        "created_at": datetime.fromtimestamp(created, UTC).isoformat(),
        "lifecycle": "active",
        "max_input_tokens": max_len,
    }


def anthropic_page(names: list[str]) -> dict[str, Any]:
    """All the models are on one page."""
    return {"has_more": False, "first_id": names[0], "last_id": names[-1]}
