"""Deltas as the choices of OpenAI's completions and chat completions. Long lists in them are lazy arrays."""

import functools
import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from kvrelay.services.tokenizer.api.http.bodies import ChatBody, CompletionBody, GenerationBody
from kvrelay.services.tokenizer.api.http.fields import JsonObject
from kvrelay.services.tokenizer.api.http.long_json import LazyArray
from kvrelay.services.tokenizer.job import SCORE_SIZE, Delta, ToolCall
from kvrelay.services.tokenizer.requests.choice import Choice
from kvrelay.services.tokenizer.requests.run import Run
from kvrelay.services.tokenizer.text.vocabulary import CONTINUATION_BYTES, Vocabulary
from kvrelay.shared.request import TokenLogprob

_LEAST_LOGPROB = -9999.0  # This stands for -inf, which JSON lacks.
_SCORES_PER_BATCH = 256
_STATE_BYTES_PER_BATCH = 64 << 10
_CHOICE_SIZE = 32  # This is the size of a step that writes a choice without tokens. See steps.py.


def usage_json(run: Run) -> JsonObject:
    usage = run.usage
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        "prompt_tokens_details": {
            "cached_tokens": usage.sources.cached,
            "sources": usage.sources,
            "miss_reason": usage.miss_reason,
        },
        "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
    }


def timing_json(run: Run) -> JsonObject:
    timing = run.timing()
    return {f"{part}_seconds": round(getattr(timing, part), 6) for part in ("queue", "prefill", "pull", "decode")}


class CompletionWriter:
    """Writes one request's choices, and remembers how far each has come. One thread at a time may use it."""

    id_prefix = "cmpl-"
    whole_object = chunk_object = "text_completion"

    def __init__(self, body: CompletionBody, vocabulary: Vocabulary) -> None:
        self._body = body
        self._has_logprobs = body.logprobs is not None and body.logprobs is not False
        self._vocabulary = vocabulary
        self._num_chars: dict[Choice, int] = {}  # This is how much text each choice has had.

    def size(self, choice: Choice, delta: Delta) -> int:
        """The size of the steps that write this delta."""
        num_echoed = len(choice.item.prompt.token_ids) if self._body.echo and delta.is_first else 0
        size = (num_echoed + len(delta.token_ids)) * (SCORE_SIZE if self._has_logprobs else 1)
        return _CHOICE_SIZE + size + delta.states_size + _prompt_fields_size(self._body, choice, delta)

    def prompt_fields(self, choice: Choice, delta: Delta) -> JsonObject:
        """What goes beside `choices`. Nothing does, since each choice may have a prompt of its own."""
        return {}

    def choice(self, choice: Choice, delta: Delta) -> JsonObject:
        body = self._body
        index = choice.place * body.n + choice.index
        echo = self._prompt_text(choice) if body.echo and delta.is_first else None
        text = delta.text if echo is None else echo + delta.text
        reply: JsonObject = {"index": index, "text": text, "logprobs": None, "finish_reason": delta.finish}
        if body.return_token_ids:
            reply["token_ids"] = delta.token_ids
        if body.return_hidden_states:
            reply["hidden_states"] = _vectors(delta.hidden_states)
        if delta.is_first:
            reply |= _prompt_fields(body, self._vocabulary, choice, delta)
        if delta.prompt_hidden_states:
            reply["prompt_hidden_states"] = _vectors(delta.prompt_hidden_states)
        if delta.stop_string:
            reply["stop_reason"] = delta.stop_string
        if self._has_logprobs:
            reply["logprobs"] = self._logprobs(choice, delta, echo)
        return reply

    def _prompt_text(self, choice: Choice) -> str:
        source = choice.item.job.source
        return source if isinstance(source, str) else self._vocabulary.decode(choice.item.prompt.token_ids)

    def _logprobs(self, choice: Choice, delta: Delta, echo: str | None) -> JsonObject:
        vocabulary = self._vocabulary
        echoed_ids = [] if echo is None else choice.item.prompt.token_ids
        offsets: list[int] = []
        if echo is not None:
            *offsets, _ = _offsets(self._echoed_pieces(echo.encode(), echoed_ids), 0)
            self._num_chars[choice] = len(echo)
        spelled = vocabulary.token_bytes
        pieces = (b"" if token_id in choice.hidden_ids else spelled[token_id] for token_id in delta.token_ids)
        *output_offsets, self._num_chars[choice] = _offsets(pieces, self._num_chars.get(choice, 0))
        offsets += output_offsets

        def scores() -> Iterator[TokenLogprob | None]:
            if echo is not None:
                yield None  # Nothing comes before the first token, so it has no score.
                yield from delta.prompt_logprobs or ()
            yield from delta.logprobs or ()

        names = (_token_name(vocabulary, token_id) for token_id in itertools.chain(echoed_ids, delta.token_ids))
        logprobs = (None if score is None else max(_LEAST_LOGPROB, score.logprob) for score in scores())
        tops = (None if score is None else self._top(score) for score in scores())
        return {
            "tokens": _array(names, len(offsets)),
            "token_logprobs": _array(logprobs, len(offsets)),
            "top_logprobs": _array(tops, len(offsets)),
            "text_offset": offsets,
        }

    def _echoed_pieces(self, text: bytes, token_ids: list[int]) -> Iterable[bytes]:
        """Each token's part of the text: nothing for a BOS that the tokenizer added, nor for an added space."""
        at = 0
        for token_id in token_ids:
            piece = self._vocabulary.token_bytes[token_id]
            if not text.startswith(piece, at):
                piece = b"" if token_id in self._vocabulary.special_ids else piece.removeprefix(b" ")
            at += len(piece)
            yield piece

    def _top(self, score: TokenLogprob) -> dict[str, float]:
        top: dict[str, float] = {}
        for token_id, logprob in (*score.top, (score.token_id, score.logprob)):
            top.setdefault(_token_name(self._vocabulary, token_id), max(_LEAST_LOGPROB, logprob))
        return top


class ChatWriter:
    """Writes one chat request's choices."""

    id_prefix = "chatcmpl-"
    whole_object, chunk_object = "chat.completion", "chat.completion.chunk"

    def __init__(self, body: ChatBody, vocabulary: Vocabulary) -> None:
        self._body = body
        self._vocabulary = vocabulary

    def size(self, choice: Choice, delta: Delta) -> int:
        """The size of the steps that write this delta."""
        return _CHOICE_SIZE + delta.size + _prompt_fields_size(self._body, choice, delta)

    def prompt_fields(self, choice: Choice, delta: Delta) -> JsonObject:
        """What goes beside `choices`, given a choice's first delta."""
        return _prompt_fields(self._body, self._vocabulary, choice, delta)

    def choice(self, choice: Choice, delta: Delta) -> JsonObject:
        body = self._body
        message: JsonObject = {"content": delta.text}
        if delta.is_first:  # The role goes with the first token, since load tools count every chunk as a token.
            message["role"] = "assistant"
        if delta.reasoning and body.shows_reasoning:
            message["reasoning_content"] = delta.reasoning
        if delta.tool_calls:
            message["tool_calls"] = [self._call(call) for call in delta.tool_calls]
            message["content"] = delta.text or None
        key = "delta" if body.stream else "message"
        reply: JsonObject = {"index": choice.index, key: message, "logprobs": None, "finish_reason": delta.finish}
        if body.logprobs:
            scores = delta.logprobs or ()
            entries = (score_json(self._vocabulary, score) for score in scores)
            reply["logprobs"] = {"content": _array(entries, len(scores)), "refusal": None}
        if body.return_token_ids:
            reply["token_ids"] = delta.token_ids
        if body.return_hidden_states:
            reply["hidden_states"] = _vectors(delta.hidden_states)
        if delta.prompt_hidden_states:
            reply["prompt_hidden_states"] = _vectors(delta.prompt_hidden_states)
        if delta.stop_string:
            reply["stop_reason"] = delta.stop_string
        return reply

    def _call(self, call: ToolCall) -> JsonObject:
        kind, key = ("custom", "input") if call.is_custom else ("function", "arguments")
        part: JsonObject
        if call.id:  # Only a call's first part has its id and its name.
            part = {"id": call.id, "type": kind, kind: {"name": call.name, key: call.arguments}}
        else:
            part = {kind: {key: call.arguments}}
        return part | {"index": call.index} if self._body.stream else part


ChoiceWriter = CompletionWriter | ChatWriter


def score_json(vocabulary: Vocabulary, score: TokenLogprob) -> JsonObject:
    """A token's logprob with its top ones, as chat completions and responses have it."""

    def entry(token_id: int, logprob: float) -> JsonObject:
        name, data = _token_name(vocabulary, token_id), vocabulary.token_bytes[token_id]
        return {"token": name, "logprob": max(_LEAST_LOGPROB, logprob), "bytes": list(data)}

    return entry(score.token_id, score.logprob) | {"top_logprobs": list(itertools.starmap(entry, score.top))}


def _prompt_fields(body: GenerationBody, vocabulary: Vocabulary, choice: Choice, delta: Delta) -> JsonObject:
    """The prompt's ids and logprobs, if they were asked for, in vLLM's form."""

    def by_token_id(score: TokenLogprob) -> JsonObject:
        ranked: dict[int, tuple[float, int | None]] = {score.token_id: (score.logprob, None)}
        ranked |= {token_id: (logprob, rank) for rank, (token_id, logprob) in enumerate(score.top, start=1)}
        return {
            str(token_id): {
                "logprob": max(_LEAST_LOGPROB, logprob),
                "rank": rank,
                "decoded_token": _token_name(vocabulary, token_id),
            }
            for token_id, (logprob, rank) in ranked.items()
        }

    token_ids = choice.item.prompt.token_ids
    fields: JsonObject = {"prompt_token_ids": token_ids} if body.return_token_ids else {}
    if body.prompt_logprobs is not None:  # Nothing comes before the first token, so it has no score.
        scores = itertools.chain([None], map(by_token_id, delta.prompt_logprobs or ()))
        fields["prompt_logprobs"] = _array(scores, len(token_ids))
    return fields


def _prompt_fields_size(body: GenerationBody, choice: Choice, delta: Delta) -> int:
    if not delta.is_first or (body.prompt_logprobs is None and not body.return_token_ids):
        return 0
    return len(choice.item.prompt.token_ids) * (1 if body.prompt_logprobs is None else SCORE_SIZE)


def _array(items: Iterable[Any], count: int) -> list[Any] | LazyArray:
    return list(items) if count <= _SCORES_PER_BATCH else LazyArray(items, _SCORES_PER_BATCH)


def _vectors(rows: list[bytes] | None) -> list[Any] | LazyArray:
    if not rows or len(rows) * len(rows[0]) <= _STATE_BYTES_PER_BATCH:
        return [np.frombuffer(row, np.float32).tolist() for row in rows or ()]
    vectors = (np.frombuffer(row, np.float32) for row in rows)
    return LazyArray(vectors, max(1, _STATE_BYTES_PER_BATCH // len(rows[0])))


def _offsets(pieces: Iterable[bytes], start: int) -> Iterator[int]:
    """The character at which each piece starts, and then the one at which the last ends."""
    return itertools.accumulate((len(piece.translate(None, CONTINUATION_BYTES)) for piece in pieces), initial=start)


@functools.lru_cache(maxsize=1 << 16)
def _token_name(vocabulary: Vocabulary, token_id: int) -> str:
    """Names are keys of `top_logprobs`, so tokens that are not whole characters must not all become U+FFFD."""
    data = vocabulary.token_bytes[token_id]
    try:
        return data.decode() or f"token_id:{token_id}"
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)
