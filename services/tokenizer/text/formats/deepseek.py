"""DeepSeek's three ways to write calls. Here `|` and `_` stand for the characters U+FF5C and U+2581.

V3 and R1     <|tool_calls_begin|><|tool_call_begin|>function<|tool_sep|>f
              ```json
              {"a": 1}
              ```<|tool_call_end|><|tool_calls_end|>

V3.1          <|tool_calls_begin|><|tool_call_begin|>f<|tool_sep|>{"a": 1}<|tool_call_end|><|tool_calls_end|>

V3.2 and V4   <|DSML|function_calls>
              <|DSML|invoke name="f">
              <|DSML|parameter name="a" string="false">1</|DSML|parameter>
              </|DSML|invoke>
              </|DSML|function_calls>
"""

from dataclasses import dataclass
from typing import Any

from kvrelay.services.tokenizer.grammar.lark import literal
from kvrelay.services.tokenizer.text.formats.base import OutputFormat, stream_json_arguments
from kvrelay.services.tokenizer.text.formats.json_text import dumps
from kvrelay.services.tokenizer.text.formats.output import NAME_CHARS, Output
from kvrelay.services.tokenizer.text.formats.reader import Reader, Reading
from kvrelay.services.tokenizer.text.formats.reasoning import ThinkingTags
from kvrelay.services.tokenizer.text.formats.syntax import Function, Syntax
from kvrelay.services.tokenizer.text.formats.tagged import TaggedFormat

_BAR, _BLANK = "\uff5c", "\u2581"
_CALLS_BEGIN, _CALLS_END, _CALL_BEGIN, _CALL_END, _SEP = _MARKERS = tuple(
    f"<{_BAR}tool {words}{_BAR}>".replace(" ", _BLANK)
    for words in ("calls begin", "calls end", "call begin", "call end", "sep")
)
_DSML = f"{_BAR}DSML{_BAR}"
_FENCE = "```"


@dataclass(frozen=True, kw_only=True)
class DeepSeekFormat(OutputFormat):
    """A CALL is `NAME name_close JSON`."""

    name_close: str

    def read_call(self, text: Reader, out: Output) -> Reading[bool]:
        name = yield from text.skip(NAME_CHARS)
        if not (out.may_call(name) and (yield from text.expect(self.name_close))):
            return False
        out.begin_call(name)
        yield from stream_json_arguments(text, out, (_FENCE, *_MARKERS))
        return True

    def write_call(self, name: str, arguments: Any) -> str:
        return name + self.name_close + dumps(arguments)

    def call_grammar(self, syntax: Syntax, function: Function) -> str:
        return f"{literal(function.name)} {syntax.text(self.name_close)} {syntax.json_arguments(function)}"


def _dsml(section: str, space: str = "") -> TaggedFormat:
    """Releases differ in the section's name, and in whether a space precedes each tag's name."""
    tag = _DSML + space
    return TaggedFormat(
        name="deepseek",
        signature=f"<{tag}{section}>",
        markers=(_DSML,),
        thinking=ThinkingTags("<think>", "</think>"),
        section_open=f"<{tag}{section}>",
        call_open=f'\n<{tag}invoke name="',
        name_close='">\n',
        key_open=f'<{tag}parameter name="',
        key_close='" string="true">',
        json_key_close='" string="false">',
        value_close=f"</{tag}parameter>",
        call_close=f"</{tag}invoke>",
        section_close=f"\n</{tag}{section}>",
        no_arguments="\n",
        newlines_first=True,
    )


_SHARED: dict[str, Any] = {
    "name": "deepseek",
    "markers": _MARKERS,
    "keeps_space": True,
    "section_open": _CALLS_BEGIN,
    "section_close": _CALLS_END,
}

DEEPSEEK_V3 = DeepSeekFormat(
    signature=f"{_CALL_BEGIN}function{_SEP}",
    call_open=f"{_CALL_BEGIN}function{_SEP}",
    name_close=f"\n{_FENCE}json\n",
    call_close=f"\n{_FENCE}{_CALL_END}",
    separator="\n",
    **_SHARED,
)
DEEPSEEK_V3_1 = DeepSeekFormat(
    signature=_CALL_BEGIN, call_open=_CALL_BEGIN, name_close=_SEP, call_close=_CALL_END, **_SHARED
)
DEEPSEEK_DSML = (_dsml("function_calls"), _dsml("tool_calls"), _dsml("calls", " "))
