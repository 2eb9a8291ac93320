"""Between the dataclasses of kvrelay.shared.request and the messages of worker.proto."""

import dataclasses
from collections.abc import Iterable, Iterator
from typing import Any

from kvrelay.shared.errors import Code, RequestError
from kvrelay.shared.request import (
    Adapter,
    FinishReason,
    Output,
    Owner,
    Prompt,
    Request,
    SamplingParams,
    Timing,
    TokenLogprob,
    TokenSources,
)
from kvrelay.v1 import common_pb2, worker_pb2

_FINISH_TO_WIRE = {
    FinishReason.STOP: common_pb2.FINISH_REASON_STOP,
    FinishReason.LENGTH: common_pb2.FINISH_REASON_LENGTH,
}
_FINISH_FROM_WIRE = {number: reason for reason, number in _FINISH_TO_WIRE.items()}
_SAMPLING_FIELDS = [field.name for field in dataclasses.fields(SamplingParams)]


def prompt_to_wire(prompt: Prompt) -> worker_pb2.TokenPrompt:
    message = worker_pb2.TokenPrompt(token_ids=prompt.token_ids, salt=prompt.salt)
    if prompt.adapter:
        message.adapter_id, message.adapter_path = prompt.adapter.id, prompt.adapter.path
    return message


def prompt_from_wire(message: worker_pb2.TokenPrompt) -> Prompt:
    adapter = Adapter(message.adapter_id, message.adapter_path) if message.adapter_id else None
    return Prompt(message.token_ids[:], message.salt, adapter)


def owner_to_wire(owner: Owner) -> worker_pb2.Owner:
    return worker_pb2.Owner(tenant=owner.tenant, weight=owner.weight, job=owner.job)


def owner_from_wire(message: worker_pb2.Owner) -> Owner:
    """A message that was left unset gives the default owner."""
    return Owner(message.tenant, message.weight or 1.0, message.job)


def request_to_wire(request: Request, handle: int, *, hold: bool) -> worker_pb2.Submission:
    return worker_pb2.Submission(
        handle=handle,
        request_id=request.request_id,
        prompt=prompt_to_wire(request.prompt),
        sampling=worker_pb2.ResolvedSampling(**{name: getattr(request.sampling, name) for name in _SAMPLING_FIELDS}),
        priority=request.priority,
        output_token_ids=request.output_token_ids,
        hold=hold,
        traceparent=request.traceparent,
        owner=owner_to_wire(request.owner),
    )


def request_from_wire(message: worker_pb2.Submission) -> Request:
    wire = message.sampling
    values: dict[str, Any] = {name: getattr(wire, name) for name in _SAMPLING_FIELDS}
    values["logit_bias"] = dict(wire.logit_bias)
    values["stop_token_ids"] = frozenset(wire.stop_token_ids)
    values["logprobs"] = wire.logprobs if wire.HasField("logprobs") else None
    values["prompt_logprobs"] = wire.prompt_logprobs if wire.HasField("prompt_logprobs") else None
    prompt = prompt_from_wire(message.prompt)
    sampling, output = SamplingParams(**values), message.output_token_ids[:]
    owner = owner_from_wire(message.owner)
    return Request(message.request_id, prompt, sampling, message.priority, output, message.traceparent, owner)


def sources_to_wire(sources: TokenSources) -> common_pb2.TokenSources:
    return common_pb2.TokenSources(**dataclasses.asdict(sources))


def sources_from_wire(message: common_pb2.TokenSources) -> TokenSources:
    return TokenSources(message.device, message.memory, message.backend, message.handoff, message.computed)


def timing_to_wire(timing: Timing) -> common_pb2.Timing:
    return common_pb2.Timing(**{f"{name}_seconds": value for name, value in dataclasses.asdict(timing).items()})


def timing_from_wire(message: common_pb2.Timing) -> Timing:
    return Timing(message.queue_seconds, message.prefill_seconds, message.pull_seconds, message.decode_seconds)


def outputs_to_wire(outputs: Iterable[tuple[int, Output]]) -> worker_pb2.DecodeResponse:
    """Packs (handle, output) pairs. Bare tokens, nearly all of the traffic, cost no message of their own."""
    handles: list[int] = []
    token_ids: list[int] = []
    rest = []
    in_rest = set()  # once a handle is here, its later tokens must follow it there to stay in order
    for handle, output in outputs:
        if output.sources or output.logprobs or output.finish_reason or output.error or handle in in_rest:
            rest.append(_output_to_wire(handle, output))
            in_rest.add(handle)
        else:
            handles += [handle] * len(output.token_ids)
            token_ids += output.token_ids
    return worker_pb2.DecodeResponse(handles=handles, token_ids=token_ids, outputs=rest)


def outputs_from_wire(message: worker_pb2.DecodeResponse) -> Iterator[tuple[int, Output]]:
    for handle, token_id in zip(message.handles, message.token_ids, strict=True):
        yield handle, Output([token_id])
    for wire in message.outputs:
        output = Output(
            wire.token_ids[:],
            _scores_from_wire(wire.logprobs),
            _scores_from_wire(wire.prompt_logprobs),
            sources_from_wire(wire.sources) if wire.HasField("sources") else None,
            timing_from_wire(wire.timing) if wire.HasField("timing") else None,
            _FINISH_FROM_WIRE.get(wire.finish_reason),
            RequestError(Code(wire.error_code), wire.error_message) if wire.error_code else None,
        )
        yield wire.handle, output


def _output_to_wire(handle: int, output: Output) -> worker_pb2.SequenceOutput:
    return worker_pb2.SequenceOutput(
        handle=handle,
        token_ids=output.token_ids,
        logprobs=_scores_to_wire(output.logprobs),
        prompt_logprobs=_scores_to_wire(output.prompt_logprobs),
        sources=sources_to_wire(output.sources) if output.sources else None,
        timing=timing_to_wire(output.timing) if output.timing else None,
        finish_reason=_FINISH_TO_WIRE[output.finish_reason] if output.finish_reason else None,
        error_code=output.error.code if output.error else None,
        error_message=output.error.message if output.error else None,
    )


def _scores_to_wire(scores: list[TokenLogprob] | None) -> list[worker_pb2.ScoredToken]:
    return [
        worker_pb2.ScoredToken(
            token_id=score.token_id,
            logprob=score.logprob,
            top_token_ids=[token_id for token_id, _ in score.top],
            top_logprobs=[logprob for _, logprob in score.top],
        )
        for score in scores or ()
    ]


def _scores_from_wire(scores: Iterable[worker_pb2.ScoredToken]) -> list[TokenLogprob] | None:
    return [
        TokenLogprob(score.token_id, score.logprob, list(zip(score.top_token_ids, score.top_logprobs, strict=True)))
        for score in scores
    ] or None
