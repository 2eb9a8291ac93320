"""Structured output: which tokens a grammar allows next, through llguidance."""

import copy
import threading
from pathlib import Path

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from numpy.typing import NDArray

from kvrelay.shared.errors import Code, RequestError, StartupError, invalid
from kvrelay.shared.models.tokenizer import load_tokenizer
from kvrelay.shared.request import Request

_MAX_ERROR_CHARS = 500


class Grammar:
    """One sequence's place in its grammar.

    Stop tokens are allowed exactly where the text so far is complete. Once nothing else can follow, the grammar has
    `ended`, and that ends the sequence whatever `min_tokens` and `ignore_eos` say.
    """

    allowed: NDArray[np.uint32]  # a bit for each token that may come next, lowest first
    ended: bool

    def __init__(self, matcher: LLMatcher, text_tokens: NDArray[np.uint32], stop_ids: frozenset[int]) -> None:
        """`text_tokens` has a bit for each token that the grammar may use as text."""
        self._matcher = matcher
        self._stop_ids = stop_ids
        self._stops = np.zeros_like(text_tokens)
        for token in stop_ids:
            self._stops[token // 32] |= 1 << token % 32
        self._text_tokens = text_tokens & ~self._stops
        self._find_allowed()

    def advance(self, token_ids: list[int]) -> None:
        """Moves past allowed tokens. Raises RequestError if the grammar cannot go on."""
        if token_ids[-1] in self._stop_ids:
            self.ended = True
        else:
            self._matcher.consume_tokens(token_ids)
            self._find_allowed()

    def preview(self, draft_ids: list[int]) -> list[NDArray[np.uint32]]:
        """What is allowed now, and after each draft for as long as the grammar would go on. Does not move."""
        masks = [self.allowed]
        if draft_ids:
            ahead = copy.copy(self)
            ahead._matcher = self._matcher.deep_copy()  # not every grammar can roll back, and none from an error
            for token in draft_ids:
                if not int(ahead.allowed[token // 32]) >> token % 32 & 1:
                    break
                try:
                    ahead.advance([token])
                except RequestError:  # raised again if this token is really drawn
                    break
                if ahead.ended:
                    break
                masks.append(ahead.allowed)
        return masks

    def _find_allowed(self) -> None:
        _check(self._matcher)
        complete = self._matcher.is_accepting()
        text = np.frombuffer(self._matcher.compute_bitmask(), np.uint32, len(self._text_tokens)) & self._text_tokens
        _check(self._matcher)
        self.ended = not text.any()
        if self.ended and not complete:
            raise invalid("The grammar cannot be completed: it needs a stop token, or one that the model lacks.")
        self.allowed = text | self._stops if complete else text


class GrammarCompiler:
    """Makes grammars for one model. Safe to call from several threads, and too slow for the step loop."""

    def __init__(self, tokenizer_folder: Path, vocab_size: int) -> None:
        self._folder = tokenizer_folder
        self._vocab_size = vocab_size
        self._lock = threading.Lock()
        self._loaded: tuple[LLTokenizer, NDArray[np.uint32]] | None = None

    def compile(self, request: Request) -> Grammar:
        """The request's grammar, moved past the output that it already has."""
        with self._lock:
            tokenizer, text_tokens = self._loaded = self._loaded or self._load_tokenizer()
        limits = LLParserLimits(verbose_errors=False)  # verbose errors quote the output
        matcher = LLMatcher(tokenizer, request.sampling.grammar, log_level=0, limits=limits)
        _check(matcher)
        if matcher.try_consume_tokens(request.output_token_ids) < len(request.output_token_ids):
            raise invalid("The output so far does not follow the grammar.", "output_token_ids")
        stop_ids = frozenset(token for token in request.sampling.stop_token_ids if 0 <= token < self._vocab_size)
        return Grammar(matcher, text_tokens, stop_ids)

    def _load_tokenizer(self) -> tuple[LLTokenizer, NDArray[np.uint32]]:
        from llguidance.hf import from_tokenizer  # late: it takes seconds, and most workers never see a grammar

        try:
            source = load_tokenizer(self._folder)
            tokenizer = from_tokenizer(source, n_vocab=max(self._vocab_size, len(source)))
        except (StartupError, ValueError) as error:
            message = f"Structured output needs a tokenizer that it can use: {error}"
            raise RequestError(Code.FAILED_PRECONDITION, message) from error
        is_text = np.arange(-(-self._vocab_size // 32) * 32) < min(self._vocab_size, len(source))
        is_text[[token for token in tokenizer.eos_tokens if token < self._vocab_size]] = False
        return tokenizer, np.packbits(is_text, bitorder="little").view(np.uint32)


def _check(matcher: LLMatcher) -> None:
    if matcher.is_error():
        reason = matcher.get_error().replace("<non-verbose/>", "").replace("NoExtensionBias", "no token can follow")
        raise invalid(f"The grammar is invalid or too complex: {reason[:_MAX_ERROR_CHARS].strip()}")
