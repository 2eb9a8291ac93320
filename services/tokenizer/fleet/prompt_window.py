"""Sends a large request's prompts to the workers a part at a time.

A worker reads a front door's submissions in order, and each takes time in proportion to its prompt. If millions of
tokens were sent at once, every later request would wait behind them for seconds.
"""

from collections import OrderedDict
from typing import Protocol

from kvrelay.shared.request import Prompt

# So many tokens keep a GPU busy for seconds: as distinct prompts to compute, or as many choices to decode.
TOKENS_PER_WORKER = 1 << 20


class Entrant(Protocol):
    def start(self) -> None: ...


class PromptWindow:
    """Bounds the prompt tokens of one job's sequences that have started and have no output yet.

    Each choice counts in full, since the worker matches each against its cache. But the choices of one prompt start
    together, so that they share its transfer and its prefill.
    """

    def __init__(self, num_workers: int) -> None:
        self._free_tokens = TOKENS_PER_WORKER * max(1, num_workers)
        self._started: dict[Entrant, int] = {}  # The values are the lengths of their prompts.
        self._held: OrderedDict[Entrant, Prompt] = OrderedDict()
        self._last_prompt: Prompt | None = None

    def enter(self, entrant: Entrant, prompt: Prompt) -> None:
        """Starts the sequence now if there is room, and otherwise in its turn."""
        self._held[entrant] = prompt
        self._start_next()

    def leave(self, entrant: Entrant) -> None:
        """Frees the room of a sequence that has had an output, or has ended."""
        self._held.pop(entrant, None)
        self._free_tokens += self._started.pop(entrant, 0)
        self._start_next()

    def _start_next(self) -> None:
        while self._held:
            entrant, prompt = next(iter(self._held.items()))
            if self._free_tokens <= 0 and prompt is not self._last_prompt:
                return
            del self._held[entrant]
            self._started[entrant] = len(prompt.token_ids)
            self._free_tokens -= len(prompt.token_ids)
            self._last_prompt = prompt
            entrant.start()
