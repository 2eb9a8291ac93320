"""A small chat template for each output format, written for these tests, and ways to run a format without a server."""

import functools
import itertools
import json
import random
from enum import Enum, auto

from tokenizers import AddedToken, Tokenizer

from kvrelay.services.tokenizer.job import Delta, Finish
from kvrelay.services.tokenizer.requests.grammars import GrammarBuilder
from kvrelay.services.tokenizer.text.formats.parser import TurnParser
from kvrelay.services.tokenizer.text.templates import ChatTemplate
from kvrelay.shared.grammar.matcher import Matcher
from tests.support.door_steps import finish
from tests.support.languages import as_a_worker_holds
from tests.support.models import tiny_model

END = "<|im_end|>"


def _template(call, *, thought="<think>\n{}\n</think>\n\n", before="", between="", after="", gap="", macros=""):
    """`call` sees `name`, `args` and `call`. The other pieces are plain text."""

    def text(piece):
        return "{{ " + json.dumps(piece, ensure_ascii=False) + " }}"

    opener, _, closer = thought.partition("{}")
    return (
        macros + "{% if tools %}Tools: {{ tools | tojson }}{% endif %}"
        "{% for m in messages %}<|im_start|>{{ m.role }}: "
        "{% if m.reasoning_content %}" + text(opener) + "{{ m.reasoning_content }}" + text(closer) + "{% endif %}"
        "{{ m.content }}{% if m.tool_calls %}{% if m.content %}" + text(gap) + "{% endif %}" + text(before)
        + "{% for call in m.tool_calls %}{% set name, args = call.function.name, call.function.arguments %}"
        + call + "{% if not loop.last %}" + text(between) + "{% endif %}{% endfor %}" + text(after) + "{% endif %}"
        + END + "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant: {% endif %}"
    )  # fmt: skip


def _each(argument):
    return "{% for key, value in args.items() %}" + argument + "{% endfor %}"


def _deepseek(text):
    return text.replace("!", "\uff5c").replace("~", "\u2581")


def _glm(newline):
    argument = f"<arg_key>{{{{ key }}}}</arg_key>{newline}<arg_value>{_VALUE}</arg_value>{newline}"
    call = "<tool_call>{{ name }}" + newline + _each(argument) + "</tool_call>"
    return _template(call, thought=f"{newline}<think>{{}}</think>{newline}", between=newline, gap=newline)


_VALUE = "{{ value if value is string else value | tojson }}"
_JSON = "{{ args | tojson }}"
_MISTRAL_THOUGHT = "[THINK]{}[/THINK]"
_DEEPSEEK_SECTION = {"before": _deepseek("<!tool~calls~begin!>"), "after": _deepseek("<!tool~calls~end!>")}
_GEMMA_VALUE = (
    '{% macro write(x) %}{% if x is string %}<|"|>{{ x }}<|"|>{% elif x is mapping %}{{ "{" }}'
    '{% for k, v in x.items() %}{{ k }}:{{ write(v) }}{{ "," if not loop.last }}{% endfor %}{{ "}" }}'
    '{% elif x is sequence %}[{% for v in x %}{{ write(v) }}{{ "," if not loop.last }}{% endfor %}]'
    "{% else %}{{ x | tojson }}{% endif %}{% endmacro %}"
)
_HARMONY = (
    "{% if tools %}Tools: {{ tools | tojson }}{% endif %}Effort: {{ reasoning_effort | default('medium') }}"
    "{% for m in messages %}<|start|>{{ m.role }}"
    "{% if m.thinking %}<|channel|>analysis<|message|>{{ m.thinking }}<|end|><|start|>assistant{% endif %}"
    "{% if m.tool_calls %}{% set f = m.tool_calls[0].function %}"
    "{{ ' to=functions.' + f.name }}<|channel|>commentary json<|message|>{{ f.arguments | tojson }}<|call|>"
    "{% elif m.role == 'assistant' %}<|channel|>final<|message|>{{ m.content }}<|end|>"
    "{% else %}<|message|>{{ m.content }}<|end|>{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant{% endif %}"
)

TEMPLATES = {
    "hermes": _template(
        '<tool_call>\n{"name": "{{ name }}", "arguments": ' + _JSON + "}\n</tool_call>", between="\n", gap="\n"
    ),
    "llama3": "{{ 'ipython ' if tools }}" + _template('{"name": "{{ name }}", "parameters": ' + _JSON + "}"),
    "qwen_xml": _template(
        "<tool_call>\n<function={{ name }}>\n"
        + _each("<parameter={{ key }}>\n{{ value | tojson if value is iterable and value is not string else value }}"
                "\n</parameter>\n")
        + "</function>\n</tool_call>",
        between="\n",
        gap="\n\n",
    ),
    "mistral": _template("[TOOL_CALLS]{{ name }}[ARGS]" + _JSON, thought=_MISTRAL_THOUGHT),
    "mistral with ids": _template(
        "[TOOL_CALLS]{{ name }}[CALL_ID]{{ call.id }}[ARGS]" + _JSON, thought=_MISTRAL_THOUGHT
    ),
    "mistral list": _template(
        '{"name": "{{ name }}", "arguments": ' + _JSON + "}",
        thought=_MISTRAL_THOUGHT,
        before="[TOOL_CALLS][",
        between=", ",
        after="]",
    ),
    "harmony": _HARMONY,
    "gemma4": _template(
        "<|tool_call>call:{{ name }}{{ write(args) }}<tool_call|>",
        thought="<|channel>thought\n{}\n<channel|>",
        macros=_GEMMA_VALUE,
    ),
    "glm": _glm(""),
    "glm with newlines": _glm("\n"),
    "deepseek v3": _template(
        _deepseek("<!tool~call~begin!>function<!tool~sep!>{{ name }}\n```json\n{{ args + '' }}\n```<!tool~call~end!>"),
        between="\n",
        **_DEEPSEEK_SECTION,
    ),
    "deepseek v3.1": _template(
        _deepseek("<!tool~call~begin!>{{ name }}<!tool~sep!>" + _JSON + "<!tool~call~end!>"), **_DEEPSEEK_SECTION
    ),
    "deepseek dsml": _template(
        _deepseek(
            '<!DSML!invoke name="{{ name }}">\n'
            + _each('<!DSML!parameter name="{{ key }}" string="{{ (value is string) | tojson }}">'
                    + _VALUE + "</!DSML!parameter>\n")
            + "</!DSML!invoke>\n"
        ),
        thought="<think>{}</think>",
        before=_deepseek("<!DSML!function_calls>\n"),
        after=_deepseek("</!DSML!function_calls>"),
        gap="\n\n",
    ),
    "minimax": _template(
        '<invoke name="{{ name }}">\n'
        + _each('<parameter name="{{ key }}">' + _VALUE + "</parameter>\n")
        + "</invoke>\n",
        before="<minimax:tool_call>\n",
        after="</minimax:tool_call>",
        gap="\n",
    ),
}  # fmt: skip


@functools.cache
def template(name):
    return ChatTemplate(TEMPLATES[name], {}, "auto")


def cuts(text, count=8):
    """The text whole, a character at a time, and in seeded random pieces."""
    yield [text]
    yield [*text, ""]
    rng = random.Random(0)
    for _ in range(count):
        edges = [0, *sorted(rng.choices(range(len(text) + 1), k=5)), len(text)]
        yield [text[start:end] for start, end in itertools.pairwise(edges)]


def parse(turn, pieces, reason=Finish.STOP):
    """The sum of the deltas that the pieces become."""
    parser, total = TurnParser(turn), Delta("", [], tool_calls=[])
    finish(parser.resume())
    for place, piece in enumerate(pieces, start=1):
        delta = Delta(piece, [], finish=reason if place == len(pieces) else None)
        parser.parse(delta)
        total.extend(delta)
    assert [call.index for call in total.tool_calls] == list(range(parser.num_calls))
    assert len({call.id for call in total.tool_calls}) == parser.num_calls
    return total


def outcome(turn, pieces, reason=Finish.STOP):
    total = parse(turn, pieces, reason)
    return total.reasoning, total.text, [(call.name, call.arguments) for call in total.tool_calls]


def parse_every_way(turn, text, reason=Finish.STOP):
    """The thinking, the text and the calls, which must be the same however the text is cut."""
    first, *others = (outcome(turn, pieces, reason) for pieces in cuts(text))
    assert others == [first] * len(others)
    return first


class Markers(Enum):
    """What a format's markers are to the tokenizer."""

    TEXT = auto()
    ADDED = auto()
    SPECIAL = auto()


@functools.cache
def _tokenizers(markers, kind):
    tokenizer = Tokenizer.from_file(str(tiny_model() / "tokenizer.json"))
    if kind is not Markers.TEXT:
        tokenizer.add_tokens([AddedToken(marker, special=kind is Markers.SPECIAL) for marker in markers])
    return tokenizer, as_a_worker_holds(tokenizer)


def language(turn, constraint=None, *, markers=Markers.SPECIAL, ignored=None):
    """Builds the turn's grammar, and returns the test of whether a worker's matcher accepts a text."""
    tokenizer, compiled = _tokenizers(() if markers is Markers.TEXT else turn.markers, markers)
    added = {token.content: token_id for token_id, token in tokenizer.get_added_tokens_decoder().items()}
    at_start = Matcher.compile(compiled, finish(GrammarBuilder(added, ignored).build(constraint, turn)))

    def accepts(*pieces):
        """Each piece is tokenized alone, so a marker that spans two is spelled out."""
        matcher = at_start.copy()
        token_ids = [token_id for piece in pieces for token_id in tokenizer.encode(piece).ids]
        return matcher.try_consume(token_ids) and matcher.mask()[1]

    return accepts
