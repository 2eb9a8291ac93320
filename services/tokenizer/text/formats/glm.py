"""GLM 4.5 and later. From 4.7 on there are no newlines between the tags.

<tool_call>f
<arg_key>a</arg_key>
<arg_value>1</arg_value>
</tool_call>
"""

from kvrelay.services.tokenizer.text.formats.reasoning import ThinkingTags
from kvrelay.services.tokenizer.text.formats.tagged import TaggedFormat


def _glm(line_end: str) -> TaggedFormat:
    key_close = f"</arg_key>{line_end}<arg_value>"
    return TaggedFormat(
        name="glm",
        signature=key_close,
        markers=("<tool_call>", "</tool_call>", "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"),
        end_tokens=("<|observation|>",),
        thinking=ThinkingTags("<think>", "</think>", padding="\n", gap=line_end, lead=line_end),
        call_open="<tool_call>",
        name_close=line_end,
        key_open="<arg_key>",
        key_close=key_close,
        value_close="</arg_value>",
        line_end=line_end,
        call_close="</tool_call>",
        separator=line_end,
    )


GLM = _glm("")
GLM_WITH_NEWLINES = _glm("\n")
