"""One sequence of a request: workers' tokens in, the client's deltas out. This is the path that every token takes."""

from time import monotonic

from kvrelay.services.tokenizer.fleet import Generation
from kvrelay.services.tokenizer.job import Chat, Delta, Finish
from kvrelay.services.tokenizer.metrics import DoorMetrics
from kvrelay.services.tokenizer.requests.model import ServedModel
from kvrelay.services.tokenizer.requests.pacer import Pacer
from kvrelay.services.tokenizer.requests.prompts import Prepared
from kvrelay.services.tokenizer.text.detokenizer import Detokenizer
from kvrelay.services.tokenizer.text.formats.reasoning import THINK_CLOSE, THINK_OPEN, ReasoningParser, Thinking
from kvrelay.services.tokenizer.text.formats.tool_calls import ToolCallParser
from kvrelay.shared.request import FinishReason, Output, Timing, TokenSources


class Choice:
    """Owns one sequence's detokenizer, parsers and timing. Only the event loop may use it."""

    def __init__(
        self, model: ServedModel, item: Prepared, place: int, generation: Generation, metrics: DoorMetrics, began: float
    ) -> None:
        """`place` is the job's place in its batch, and `began` is when the request arrived."""
        self.item = item
        self.place = place
        self.index = generation.request.sampling.choice
        self.generation = generation
        self.num_tokens = 0
        self.num_reasoning_tokens = 0
        self.sources = TokenSources()  # These are zero until the first delta.
        self.timing = Timing()
        self.finish: Finish | None = None
        self._metrics = metrics
        self._began = began
        self._first_at = self._last_at = 0.0  # These are zero until a delta has been read.

        options, chat = item.job.options, item.job.source
        markers: tuple[str, ...] = ()
        self._reasoning = self._tools = None
        if item.thinking is not Thinking.OFF:
            self._reasoning = ReasoningParser(item.thinking)
            markers += THINK_OPEN, THINK_CLOSE
        if isinstance(chat, Chat) and chat.offered_tools and model.template:
            form = model.template.tool_format
            self._tools = ToolCallParser(form, item.tool_names, parallel=chat.parallel_tool_calls)
            markers += form.opener, form.closer
        vocabulary = model.vocabulary
        # The parsers have to see their markers, even where those are special tokens.
        self.hidden_ids = vocabulary.special_ids_but(markers) if options.skip_special_tokens else frozenset()
        self._detokenizer = Detokenizer(vocabulary.token_bytes, self.hidden_ids, item.stop, options.min_tokens)

    async def next(self, pacer: Pacer) -> Delta:
        """Everything since the last call. Do not call it again once `finish` is set."""
        unread = await self.generation.wait()
        # Neither the first delta nor the last is held back.
        while self._first_at and not unread.finish_reason and not pacer.may_write():
            await pacer.resumed.wait()
        output = await self.generation.next()
        delta = self._parse(output) if self._reasoning or self._tools else self._read(output)
        now, count = monotonic(), len(delta.token_ids)
        if not self._first_at:
            delta.is_first = True
            self._first_at = self._last_at = now
            self.sources, self.timing = output.sources or self.sources, output.timing or self.timing
            self._metrics.first_token.observe(now - self._began)
        if gaps := count if self.num_tokens else max(0, count - 1):
            self._metrics.between_tokens.observe(now - self._last_at, gaps)
        self._last_at = now
        self.num_tokens += count
        self.num_reasoning_tokens += delta.num_reasoning_tokens
        if delta.finish:
            self.finish = delta.finish
            self.timing.decode = now - self._first_at
            self._metrics.end_to_end.observe(now - self._began)
            self.generation.cancel()  # The worker knows nothing of stop strings.
        return delta

    def _read(self, output: Output) -> Delta:
        token_ids, reason, detokenizer = output.token_ids, output.finish_reason, self._detokenizer
        stop_ids = self.generation.request.sampling.stop_token_ids
        ends_in_stop_token = reason is FinishReason.STOP and token_ids and token_ids[-1] in stop_ids
        text, used = detokenizer.add(token_ids[:-1] if ends_in_stop_token else token_ids)
        delta = Delta(text, token_ids, output.logprobs, output.prompt_logprobs)
        if detokenizer.stopped:
            delta.token_ids = token_ids[:used]
            delta.logprobs = output.logprobs and output.logprobs[:used]
            delta.finish = Finish.STOP
        elif reason:
            delta.text += detokenizer.flush()
            delta.finish = Finish(reason)
        return delta

    def _parse(self, output: Output) -> Delta:
        """Goes a token at a time, so that it can stop at the very token that completes the only call allowed."""
        total = Delta("", [], prompt_logprobs=output.prompt_logprobs)
        for at in range(max(1, len(output.token_ids))):
            reason = output.finish_reason if at + 1 >= len(output.token_ids) else None
            delta = self._read(Output(output.token_ids[at : at + 1], finish_reason=reason))
            last = delta.finish is not None
            if self._reasoning:
                delta.reasoning, delta.text = self._reasoning.feed(delta.text, last=last)
            if self._tools:
                delta.text, delta.tool_calls = self._tools.feed(delta.text, last=last)
                if self._tools.done or (self._tools.num_calls and delta.finish is Finish.STOP):
                    delta.finish = Finish.TOOL_CALLS
            total.extend(delta)
            if total.finish:
                break
        total.logprobs = output.logprobs and output.logprobs[: len(total.token_ids)]
        return total
