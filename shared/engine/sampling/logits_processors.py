"""An operator's own code between the model's logits and the sampler. A request names it, and sends only plain data.

An entry point in the group `kvrelay.logits_processors` is called with a request's `args`, once for each sequence on
each worker that the sequence reaches, and returns a `LogitsProcessor`.
"""

import json
from collections.abc import Callable
from importlib.metadata import entry_points

import torch
from torch import Tensor

from kvrelay.shared.engine.sampling.sampler import Sample, broken_logits
from kvrelay.shared.errors import Code, RequestError, StartupError, invalid
from kvrelay.shared.request import Request
from kvrelay.shared.runtime.logs import Logger

log = Logger(__name__)

LogitsProcessor = Callable[[tuple[int, ...], tuple[int, ...], Tensor], Tensor]
"""Takes the prompt's ids, the output's so far, and the float32 logits of the next token. Returns the logits to use.

A prompt that was given as embeddings has no ids.
"""

_PARAM = "logits_processors"
_MAX_REASON_CHARS = 500
_FAILURES = Exception, SystemExit  # A processor's `sys.exit` must not end the worker either.


class InstalledProcessors:
    """The entry points, which are all imported at the start, so that a broken one stops that. It never changes."""

    def __init__(self) -> None:
        self._factories: dict[str, Callable[..., LogitsProcessor]] = {}
        for point in entry_points(group="kvrelay.logits_processors"):
            if point.name in self._factories:
                raise StartupError(f"two installed packages have a logits processor named {point.name!r}")
            try:
                self._factories[point.name] = point.load()
            except Exception as error:
                raise StartupError(f"cannot load the logits processor {point.name!r}: {error!r}") from error
        if self._factories:
            log.info("logits processors installed", names=",".join(sorted(self._factories)))

    def build(self, request: Request) -> "ProcessorChain":
        """Raises RequestError for a name that is not installed, or for arguments that its processor refuses."""
        calls = json.loads(request.sampling.logits_processors)
        return ProcessorChain(
            request, [(call["name"], self._make(call["name"], call["args"], request)) for call in calls]
        )

    def _make(self, name: str, args: dict[str, object], request: Request) -> LogitsProcessor:
        if name not in self._factories:
            names = ", ".join(sorted(self._factories)) or "none"
            raise invalid(f"the logits processor {name!r} is not installed; installed: {names}", _PARAM)
        try:
            return self._factories[name](**args)
        except (TypeError, ValueError) as cause:
            reason = str(cause)[:_MAX_REASON_CHARS].encode(errors="replace").decode()
            raise invalid(f"the logits processor {name!r} refuses its args: {reason}", _PARAM) from None
        except _FAILURES as cause:
            raise _report_failure(name, cause, request.request_id) from None


class ProcessorChain:
    """Owns one sequence's processors. It is made on a helper thread, and then belongs to the step loop."""

    def __init__(self, request: Request, processors: list[tuple[str, LogitsProcessor]]) -> None:
        prompt = request.prompt
        self._request_id, self._processors = request.request_id, processors
        self._num_prompt_tokens = len(prompt.token_ids)
        self._prompt_ids = () if prompt.is_embeddings else tuple(prompt.token_ids)

    def apply(self, token_ids: list[int], logits: Tensor) -> Callable[[Sample], Sample]:
        """Changes the row of `logits` that follows `token_ids`. The result puts any failure in the sample's place."""
        output_ids, values = tuple(token_ids[self._num_prompt_tokens :]), logits.to(torch.float32, copy=True)
        were_finite = logits.max().isfinite().to("cpu", non_blocking=True)  # It is read once the step has ended.
        for name, processor in self._processors:
            try:
                result = processor(self._prompt_ids, output_ids, values)
                if not (error := _wrong_result(name, result, logits, self._request_id)):
                    values.copy_(result)
            except _FAILURES as cause:
                error = _report_failure(name, cause, self._request_id)
            if error:
                failure = Sample([], error=error)
                return lambda _: failure if were_finite else broken_logits()
        # A large bonus must not become infinite in half precision.
        logits.copy_(values.where(values.isinf(), values.clamp(max=torch.finfo(logits.dtype).max)))

        def blame(sample: Sample) -> Sample:
            """Only a failure of the model's own may make the engine drop the sequence's cached pages."""
            if not were_finite:
                return broken_logits()
            if sample.error and sample.error.code is Code.INTERNAL:
                message = "the logits processors left no token to choose, or gave a logit of NaN or +inf"
                return Sample([], error=RequestError(Code.FAILED_PRECONDITION, message, _PARAM))
            return sample

        return blame


def _report_failure(name: str, cause: BaseException, request_id: str) -> RequestError:
    """What the exception says is for the operator, since it may tell of more than this request."""
    log.failure("a logits processor failed", cause, processor=name, request_id=request_id)
    message = f"the logits processor {name!r} failed with {type(cause).__name__}; the worker's log has more"
    return RequestError(Code.FAILED_PRECONDITION, message, _PARAM)


def _wrong_result(name: str, result: object, logits: Tensor, request_id: str) -> RequestError | None:
    if isinstance(result, Tensor) and result.shape == logits.shape:
        return None
    given = f"shape {list(result.shape)}" if isinstance(result, Tensor) else type(result).__name__
    log.warning("a logits processor gave a wrong result", processor=name, result=given, request_id=request_id)
    message = f"the logits processor {name!r} must return a tensor of shape {list(logits.shape)}, not {given}"
    return RequestError(Code.FAILED_PRECONDITION, message, _PARAM)
