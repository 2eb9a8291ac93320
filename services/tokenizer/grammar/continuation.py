"""Where a grammar starts in a turn that the client has begun."""

import re

from kvrelay.services.tokenizer.steps import Steps
from kvrelay.shared.errors import invalid
from kvrelay.shared.grammar.source import Prefix

MAX_PREFIX_CHARS = 1 << 20

_SIZE_PER_CHAR = 4
_OPENER = re.compile(r'\{\s*+(?="|\}|$)|\[\s*+(?=["{\[\]0-9-]|true|false|null|$)')
_JSON_PIECE = re.compile(r'"(?:[^"\\]++|\\.?)*+"?|[ \t\r\n]+|[^"{}\[\] \t\r\n]+|.', re.DOTALL)


def read_prefix(text: str, *, has_json: bool, param: str) -> Steps[Prefix]:
    """The ways to read the text as the start of a match.

    The client may have indented its JSON, which a grammar does not allow, or put words or a code fence before it. Text
    that ends inside JSON must fit. Any other text that does not fit is a preamble, and the match begins after it.
    """
    if len(text) > MAX_PREFIX_CHARS:
        raise invalid(f"a turn that {param} continues has more than the limit of {MAX_PREFIX_CHARS} characters", param)
    yield len(text) * _SIZE_PER_CHAR
    readings = [text, text.lstrip()]
    open_json = ""
    if has_json:
        compact, open_json = _compact(text)
        readings += [compact.strip() if not open_json else compact.lstrip(), open_json]
    return Prefix([reading for reading in dict.fromkeys(readings) if reading], must_fit=bool(open_json))


def _compact(text: str) -> tuple[str, str]:
    """The text without the padding in its JSON, and the part of that from a bracket that is never closed."""
    pieces: list[str] = []
    place = 0
    while opener := _OPENER.search(text, place):
        pieces.append(text[place : opener.start()])
        first, depth = len(pieces), 0
        for match in _JSON_PIECE.finditer(text, opener.start()):
            piece, place = match[0], match.end()
            depth += (piece in "{[") - (piece in "}]")
            if not piece.isspace():
                pieces.append(piece)
            elif pieces[-1][-1] in ",:" or (place == len(text) and pieces[-1][-1].isdigit()):
                pieces.append(" ")  # After a number it fits no grammar, which is better than more digits after it.
            if not depth:
                break
        if depth:
            return "".join(pieces), "".join(pieces[first:])
    return "".join(pieces) + text[place:], ""
