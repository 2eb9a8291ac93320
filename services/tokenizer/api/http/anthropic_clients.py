"""What Anthropic's clients expect: their shape of errors, and more fields of /v1/models."""

from datetime import UTC, datetime
from typing import Any

from aiohttp import web

from kvrelay.services.tokenizer.limits import ContextLengthError
from kvrelay.shared.errors import RequestError

_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
    504: "timeout_error",
}


def is_from_anthropic_client(request: web.Request) -> bool:
    """Their clients also list models, and send their version with every request.

    Gateways pass that header on to routes that Anthropic lacks, and those keep their own shapes.
    """
    may_be_theirs = request.path.startswith("/v1/models") or request.match_info.route.resource is None
    return request.path.startswith("/v1/messages") or (may_be_theirs and "anthropic-version" in request.headers)


def anthropic_error_body(error: RequestError, status: int, request_id: str) -> dict[str, Any]:
    message = error.message.encode(errors="replace").decode()
    if isinstance(error, ContextLengthError):
        message = f"{_overflow(error)}. {message}"
    details = {"type": _TYPES.get(status, "invalid_request_error"), "message": message}
    return {"type": "error", "error": details, "request_id": request_id or None}


def _overflow(error: ContextLengthError) -> str:
    """Clients match these very words. They then compact the conversation, or try again with a lower max_tokens."""
    prompt, max_len = error.num_prompt_tokens, error.max_len
    if not prompt:
        return "prompt is too long"
    if prompt >= max_len:  # The longest prompt leaves room for one token.
        return f"prompt is too long: {prompt} tokens > {max_len - 1} maximum"
    return f"input length and `max_tokens` exceed context limit: {prompt} + {error.max_tokens} > {max_len}"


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
