"""Llama 3.1 to 3.3. No marker announces a call, so only a turn that begins with one has any.

{"name": "f", "parameters": {"a": 1}}; {"name": "g", "parameters": {}}
"""

import re

from kvrelay.services.tokenizer.grammar.lark import ANY_TEXT, either, literal
from kvrelay.services.tokenizer.text.formats.base import Expected, TemplateTurn, one_call_a_turn
from kvrelay.services.tokenizer.text.formats.hermes import JsonCallFormat
from kvrelay.services.tokenizer.text.formats.output import Output
from kvrelay.services.tokenizer.text.formats.reader import SPACE, SPACE_CHARS, Reader, Reading
from kvrelay.services.tokenizer.text.formats.syntax import NEWLINES, Syntax

_PYTHON_TAG = "<|python_tag|>"  # The model may write it before a call.
_BETWEEN_CALLS = re.compile(f"[{SPACE_CHARS};]*")
_SPACES = r"/[ \t\r\n]*/"


class Llama3Format(JsonCallFormat):
    """A turn begins with its calls, if it has any. All that follows them is text."""

    def read(self, text: Reader, out: Output) -> Reading[None]:
        while True:
            text.record()
            yield from text.skip(_BETWEEN_CALLS if out.num_calls else SPACE)
            if out.num_calls and not (yield from text.peek()):
                return
            yield from text.take(_PYTHON_TAG)
            if not (yield from self.read_call(text, out)):
                break
        out.text(text.stop_recording())
        yield from text.until((), out.text)

    def grammar(self, syntax: Syntax, expected: Expected) -> str:
        """Free text may not begin as a call does, not even after white space."""
        like_a_call = f'{_SPACES} ("{{" | {literal(_PYTHON_TAG)}) {ANY_TEXT}'
        answer = expected.answer or syntax.writer.terminal(f"{ANY_TEXT} & ~({like_a_call})")
        if not expected.calls:
            return answer
        calls = f"{NEWLINES} ({syntax.text(_PYTHON_TAG)})? {self._calls_after_opener(syntax, expected)}"
        return calls if expected.is_forced else either([calls, answer])

    def adapt(self, turns: list[TemplateTurn]) -> list[TemplateTurn]:
        return one_call_a_turn(turns)


LLAMA3 = Llama3Format(
    name="llama3",
    signature="ipython",
    markers=(_PYTHON_TAG,),
    end_tokens=("<|eom_id|>",),
    separator="; ",
    arguments_key="parameters",
)
