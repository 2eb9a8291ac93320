"""Tells a misspelt option from a field that only means nothing to us."""

import difflib

from kvrelay.client.records import Options

# These are the names that OpenAI and vLLM have for our options, which spelling alone would not find.
_OTHERS_NAMES = {
    "guided_choice": "choice",
    "guided_grammar": "lark",
    "guided_json": "json_schema",
    "guided_regex": "regex",
    "max_completion_tokens": "max_tokens",
    "n": "OpenAI's batch format, which has n",
    "response_format": "json_schema",
    "structured_outputs": "json_schema",
    "thinking_token_budget": "thinking_budget",
    "top_logprobs": "logprobs",
}


def meant_option(name: str) -> str | None:
    """The option that `name` misspells, or is another server's name for."""
    return _OTHERS_NAMES.get(name) or misspelt_option(name)


def misspelt_option(name: str) -> str | None:
    """The option that `name` nearly is. A name that is spelt right, for any server, has none."""
    if name in Options.__annotations__ or name in _OTHERS_NAMES:
        return None
    close = difflib.get_close_matches(name.strip().lower(), Options.__annotations__, n=1, cutoff=0.8)
    return close[0] if close else None
