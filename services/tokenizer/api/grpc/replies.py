"""Deltas and vectors as encoded replies, built in steps."""

import itertools
from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from kvrelay.services.tokenizer.api.grpc.encoding import as_field
from kvrelay.services.tokenizer.job import SCORE_SIZE, Delta, Finish, Scores
from kvrelay.services.tokenizer.requests.choice import Choice
from kvrelay.services.tokenizer.steps import Steps
from kvrelay.shared.rpc.wire import miss_reason_to_wire, sources_to_wire, timing_to_wire
from kvrelay.v1 import common_pb2
from kvrelay.v1 import inference_pb2 as pb

_FINISH = {finish: getattr(common_pb2, f"FINISH_REASON_{finish.name}") for finish in Finish}
_SCORES_PER_STEP = 256
_STATES_PER_STEP = 64
_CHOICE_SIZE = 64  # This is the size of a step that writes a choice without tokens. See steps.py.
_BYTES_PER_SIZE = 256  # Joining this many bytes is a step of size 1.
_VALUES_PER_SIZE = 4  # Writing this many numbers of an embedding is a step of size 1.


def delta_message(choice: Choice, delta: Delta) -> pb.GenerateResponse:
    """All of a delta but its logprobs and hidden states."""
    reply = pb.GenerateResponse(text=delta.text, token_ids=delta.token_ids, choice=choice.index)
    reply.system_fingerprint = choice.generation.fingerprint
    if delta.reasoning:
        reply.reasoning_content = delta.reasoning
    for call in delta.tool_calls or ():
        reply.tool_calls.add(
            index=call.index, id=call.id, name=call.name, arguments=call.arguments, is_custom=call.is_custom
        )
    if delta.finish:
        reply.finish_reason = _FINISH[delta.finish]
        reply.stop_string = delta.stop_string or ""
        reply.timing.CopyFrom(timing_to_wire(choice.timing))
        reply.usage.prompt_tokens = len(choice.item.prompt.token_ids)
        reply.usage.completion_tokens = choice.num_tokens
        reply.usage.reasoning_tokens = choice.num_reasoning_tokens
        reply.usage.cached_tokens = choice.sources.cached
        reply.usage.miss_reason = miss_reason_to_wire(choice.miss_reason)
        reply.usage.sources.CopyFrom(sources_to_wire(choice.sources))
    return reply


def encode_delta(choice: Choice, delta: Delta, token_bytes: Mapping[int, bytes]) -> Steps[bytes]:
    """A GenerateResponse with all of the delta, its logprobs and hidden states included."""
    parts = yield from _reply_parts(choice, delta, token_bytes)
    return (yield from _join(parts))


def encode_answer(
    envelope: pb.CompleteResponse | pb.CompleteBatchResponse,
    answer: list[tuple[Choice, Delta]],
    token_bytes: Mapping[int, bytes],
) -> Steps[bytes]:
    """`envelope`, with the answer as its choices."""
    parts = [envelope.SerializeToString()]
    for choice, delta in answer:
        parts += as_field(envelope.CHOICES_FIELD_NUMBER, (yield from _reply_parts(choice, delta, token_bytes)))
    return (yield from _join(parts))


def encode_embeddings(vectors: NDArray[np.float32], num_tokens: int, fingerprint: str) -> Steps[bytes]:
    """An EmbedResponse with one embedding for each row of `vectors`."""
    parts = [pb.EmbedResponse(prompt_tokens=num_tokens, system_fingerprint=fingerprint).SerializeToString()]
    for row in vectors:
        yield len(row) // _VALUES_PER_SIZE
        parts.append(pb.EmbedResponse(embeddings=[pb.Embedding(values=row.tolist())]).SerializeToString())
    return (yield from _join(parts))


def _reply_parts(choice: Choice, delta: Delta, token_bytes: Mapping[int, bytes]) -> Steps[list[bytes]]:
    yield _CHOICE_SIZE + len(delta.token_ids)
    parts = [delta_message(choice, delta).SerializeToString()]
    if delta.logprobs:
        parts += yield from _score_parts("logprobs", delta.logprobs, token_bytes)
    if delta.prompt_logprobs:
        parts += yield from _score_parts("prompt_logprobs", delta.prompt_logprobs, token_bytes)
    if delta.hidden_states:
        parts += yield from _state_parts("hidden_states", delta.hidden_states)
    if delta.prompt_hidden_states:
        parts += yield from _state_parts("prompt_hidden_states", delta.prompt_hidden_states)
    return parts


def _state_parts(field_name: str, rows: list[bytes]) -> Steps[list[bytes]]:
    parts = []
    for start in range(0, len(rows), _STATES_PER_STEP):
        step_rows = rows[start : start + _STATES_PER_STEP]
        yield sum(map(len, step_rows)) // _BYTES_PER_SIZE
        part = pb.GenerateResponse()
        getattr(part, field_name).extend(step_rows)
        parts.append(part.SerializeToString())
    return parts


def _score_parts(field_name: str, scores: Scores, token_bytes: Mapping[int, bytes]) -> Steps[list[bytes]]:
    parts, unread = [], iter(scores)
    for start in range(0, len(scores), _SCORES_PER_STEP):
        yield min(_SCORES_PER_STEP, len(scores) - start) * SCORE_SIZE
        part = pb.GenerateResponse()
        field = getattr(part, field_name)
        for score in itertools.islice(unread, _SCORES_PER_STEP):
            top = field.add(token_id=score.token_id, logprob=score.logprob, token=token_bytes[score.token_id]).top
            for token_id, logprob in score.top:
                top.add(token_id=token_id, logprob=logprob, token=token_bytes[token_id])
        parts.append(part.SerializeToString())
    return parts


def _join(parts: list[bytes]) -> Steps[bytes]:
    yield sum(map(len, parts)) // _BYTES_PER_SIZE
    return b"".join(parts)
