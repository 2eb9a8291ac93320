"""Qwen3-Coder, Qwen3.5 and later, and Nemotron 3.

<tool_call>
<function=f>
<parameter=a>
1
</parameter>
</function>
</tool_call>
"""

from kvrelay.services.tokenizer.text.formats.tagged import TaggedFormat

QWEN_XML = TaggedFormat(
    name="qwen_xml",
    signature="<tool_call>\n<function=",
    markers=("<tool_call>", "</tool_call>"),
    call_open="<tool_call>\n<function=",
    bare_opener="<function=",
    name_close=">\n",
    key_open="<parameter=",
    key_close=">",
    padding="\n",
    value_close="</parameter>",
    call_close="</function>\n</tool_call>",
    separator="\n",
    newline_last=True,
    writes_python=True,
)
