"""Deltas as the choices of OpenAI's completions and chat completions."""

from collections.abc import Iterable, Sequence
from typing import Any

from kvrelay.services.tokenizer.api.http.bodies import ChatBody, CompletionBody
from kvrelay.services.tokenizer.job import Delta, ToolCall
from kvrelay.services.tokenizer.requests.choice import Choice
from kvrelay.services.tokenizer.requests.pipeline import Run
from kvrelay.services.tokenizer.text.vocabulary import Vocabulary
from kvrelay.shared.request import TokenLogprob

Json = dict[str, Any]

_LEAST_LOGPROB = -9999.0  # stands for -inf, which JSON lacks
_CONTINUATION_BYTES = bytes(range(0x80, 0xC0))


def usage_json(run: Run) -> Json:
    usage = run.usage
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.sources.cached, "sources": usage.sources},
    }


def timing_json(run: Run) -> Json:
    timing = run.timing()
    return {f"{part}_seconds": round(getattr(timing, part), 6) for part in ("queue", "prefill", "pull", "decode")}


class CompletionReply:
    id_prefix = "cmpl-"
    whole_object = chunk_object = "text_completion"

    def __init__(self, body: CompletionBody, vocabulary: Vocabulary) -> None:
        self.is_heavy = body.echo or body.logprobs is not None  # a reply may take long enough to need a thread
        self._body = body
        self._scored = body.logprobs is not None and body.logprobs is not False
        self._vocabulary = vocabulary
        self._offsets: dict[Choice, int] = {}  # characters so far, of the choices that have begun

    def choice(self, choice: Choice, delta: Delta) -> Json:
        body = self._body
        index = choice.place * body.n + choice.index
        reply: Json = {"index": index, "text": delta.text, "logprobs": None, "finish_reason": delta.finish}
        if body.return_token_ids:
            reply["token_ids"] = delta.token_ids
        if self._scored:
            reply["logprobs"] = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
        if choice not in self._offsets:
            self._offsets[choice] = 0
            if body.echo:
                self._echo(reply, choice, delta.prompt_logprobs or [])
        if self._scored and delta.logprobs:
            spelled = self._vocabulary.token_bytes
            pieces = (b"" if token_id in choice.hidden_ids else spelled[token_id] for token_id in delta.token_ids)
            self._add_scores(reply["logprobs"], choice, delta.logprobs, pieces)
        return reply

    def _echo(self, reply: Json, choice: Choice, scores: Sequence[TokenLogprob]) -> None:
        source, token_ids = choice.item.job.source, choice.item.prompt.token_ids
        text = source if isinstance(source, str) else self._vocabulary.decode(token_ids)
        reply["text"] = text + reply["text"]
        if self._scored:
            first = TokenLogprob(token_ids[0], 0.0)
            self._add_scores(reply["logprobs"], choice, [first, *scores], self._pieces(text.encode(), token_ids))
            reply["logprobs"]["token_logprobs"][0] = reply["logprobs"]["top_logprobs"][0] = None
            self._offsets[choice] = len(text)

    def _pieces(self, text: bytes, token_ids: list[int]) -> Iterable[bytes]:
        """Each token's part of the text: nothing for a BOS that the tokenizer added, nor for an added space."""
        at = 0
        for token_id in token_ids:
            piece = self._vocabulary.token_bytes[token_id]
            if not text.startswith(piece, at):
                piece = b"" if token_id in self._vocabulary.special_ids else piece.removeprefix(b" ")
            at += len(piece)
            yield piece

    def _add_scores(self, lists: Json, choice: Choice, scores: list[TokenLogprob], pieces: Iterable[bytes]) -> None:
        for score, piece in zip(scores, pieces, strict=True):
            top: dict[str, float] = {}
            for token_id, logprob in (*score.top, (score.token_id, score.logprob)):
                top.setdefault(_token_name(self._vocabulary, token_id), max(_LEAST_LOGPROB, logprob))
            lists["tokens"].append(_token_name(self._vocabulary, score.token_id))
            lists["token_logprobs"].append(max(_LEAST_LOGPROB, score.logprob))
            lists["top_logprobs"].append(top)
            lists["text_offset"].append(self._offsets[choice])
            self._offsets[choice] += len(piece.translate(None, _CONTINUATION_BYTES))


class ChatReply:
    id_prefix = "chatcmpl-"
    whole_object, chunk_object = "chat.completion", "chat.completion.chunk"

    def __init__(self, body: ChatBody, vocabulary: Vocabulary) -> None:
        self.is_heavy = body.logprobs
        self._body = body
        self._vocabulary = vocabulary
        self._begun: set[Choice] = set()

    def choice(self, choice: Choice, delta: Delta) -> Json:
        body = self._body
        message: Json = {"content": delta.text}
        if choice not in self._begun:  # the role goes with the first token: load tools count every chunk as one
            self._begun.add(choice)
            message["role"] = "assistant"
        if delta.reasoning:
            message["reasoning_content"] = delta.reasoning
        if delta.tool_calls:
            message["tool_calls"] = [self._call(call) for call in delta.tool_calls]
            message["content"] = delta.text or None
        key = "delta" if body.stream else "message"
        reply: Json = {"index": choice.index, key: message, "logprobs": None, "finish_reason": delta.finish}
        if body.logprobs:
            reply["logprobs"] = {"content": [self._score(score) for score in delta.logprobs or ()], "refusal": None}
        if body.return_token_ids:
            reply["token_ids"] = delta.token_ids
        return reply

    def _call(self, call: ToolCall) -> Json:
        part: Json = {"function": {"arguments": call.arguments}}
        if call.id:
            part = {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
        return part | {"index": call.index} if self._body.stream else part

    def _score(self, score: TokenLogprob) -> Json:
        top = [self._token(token_id, logprob) for token_id, logprob in score.top]
        return self._token(score.token_id, score.logprob) | {"top_logprobs": top}

    def _token(self, token_id: int, logprob: float) -> Json:
        name, data = _token_name(self._vocabulary, token_id), self._vocabulary.token_bytes[token_id]
        return {"token": name, "logprob": max(_LEAST_LOGPROB, logprob), "bytes": list(data)}


def _token_name(vocabulary: Vocabulary, token_id: int) -> str:
    """Names are keys of `top_logprobs`, so tokens that are not whole characters must not all become U+FFFD."""
    data = vocabulary.token_bytes[token_id]
    try:
        return data.decode() or f"token_id:{token_id}"
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)
