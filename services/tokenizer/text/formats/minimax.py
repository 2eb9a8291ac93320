"""MiniMax M2.

<minimax:tool_call>
<invoke name="f">
<parameter name="a">1</parameter>
</invoke>
</minimax:tool_call>
"""

from kvrelay.services.tokenizer.text.formats.tagged import TaggedFormat

_OPEN, _CLOSE = "<minimax:tool_call>", "</minimax:tool_call>"

MINIMAX = TaggedFormat(
    name="minimax",
    signature=f'{_OPEN}\n<invoke name="',
    markers=(_OPEN, _CLOSE),
    section_open=_OPEN,
    call_open='\n<invoke name="',
    name_close='">\n',
    key_open='<parameter name="',
    key_close='">',
    value_close="</parameter>",
    call_close="</invoke>",
    section_close=f"\n{_CLOSE}",
    newlines_first=True,
)
