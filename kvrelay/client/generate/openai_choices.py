"""The client's completions as the choices of OpenAI's response bodies."""

import itertools

from kvrelay.client.generate.job import Json
from kvrelay.client.records import Completion, Logprob

_LEAST_LOGPROB = -9999.0  # OpenAI writes this for minus infinity, which JSON lacks.


def chat_choice(completion: Completion) -> Json:
    message = completion.as_message()
    if completion.tool_calls and not completion.text:
        message["content"] = None
    scores = [
        _scored_token(score) | {"top_logprobs": [_scored_token(other) for other in score.top]}
        for score in completion.logprobs
    ]
    logprobs = {"content": scores, "refusal": None} if scores else None
    return {"message": message, "logprobs": logprobs, "finish_reason": completion.finish_reason}


def text_choice(completion: Completion) -> Json:
    scores = completion.logprobs
    logprobs = None
    if scores:
        lengths = (len(score.token.decode(errors="ignore")) for score in scores[:-1])
        logprobs = {
            "tokens": [_name(score) for score in scores],
            "token_logprobs": [_finite(score) for score in scores],
            "top_logprobs": [{_name(other): _finite(other) for other in (*score.top, score)} for score in scores],
            "text_offset": list(itertools.accumulate(lengths, initial=0)),
        }
    return {"text": completion.text, "logprobs": logprobs, "finish_reason": completion.finish_reason}


def _scored_token(score: Logprob) -> Json:
    return {"token": _name(score), "logprob": _finite(score), "bytes": list(score.token)}


def _name(score: Logprob) -> str:
    """Names are keys of `top_logprobs`, so tokens that are parts of characters must stay distinct."""
    return score.token.decode(errors="backslashreplace")


def _finite(score: Logprob) -> float:
    return max(_LEAST_LOGPROB, score.logprob)
