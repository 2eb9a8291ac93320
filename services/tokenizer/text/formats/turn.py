"""What one prompt expects of the model's output."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from kvrelay.services.tokenizer.job import Chat, Tool
from kvrelay.services.tokenizer.text.formats.base import OutputFormat
from kvrelay.services.tokenizer.text.formats.hermes import HERMES
from kvrelay.services.tokenizer.text.formats.reasoning import Thinking
from kvrelay.services.tokenizer.text.thinking_markers import ThinkingMarkers


@dataclass(frozen=True, eq=False)
class Turn:
    """The turn that the model is about to write, or to continue. A prompt that is no chat has the default one."""

    format: OutputFormat = HERMES
    thinking: Thinking = Thinking.OFF
    written: str = ""  # The prompt ends with this much of the thinking, if that is open, or else of the answer.
    tools: Mapping[str, Tool] = field(default_factory=dict)  # These tools are in the prompt.
    allowed: frozenset[str] | None = None  # If this is given, no other tool may be called.
    is_forced: bool = False  # There must be a call.
    is_single: bool = False  # There may be one call at most.

    @classmethod
    def of(cls, chat: Chat, form: OutputFormat, thinking: Thinking, written: str = "") -> "Turn":
        named = chat.required_tool
        return cls(
            form,
            thinking,
            written,
            tools={tool.name: tool for tool in chat.offered_tools},
            allowed=chat.allowed_tools if named is None else frozenset([named]),
            is_forced=chat.tool_choice == "required" or named is not None,
            is_single=named is not None or not chat.parallel_tool_calls,
        )

    @property
    def callable_tools(self) -> list[Tool]:
        return [tool for tool in self.tools.values() if self.allowed is None or tool.name in self.allowed]

    @property
    def written_answer(self) -> str:
        return "" if self.thinking is Thinking.OPEN else self.written

    @property
    def reads_calls(self) -> bool:
        return bool(self.tools) or self.format.marks_answer

    @property
    def thinking_markers(self) -> ThinkingMarkers | None:
        """None if the turn cannot think."""
        if self.thinking not in (Thinking.POSSIBLE, Thinking.OPEN):
            return None
        tags = self.format.thinking
        ending = tags.after_opener + tags.closer + tags.gap
        return ThinkingMarkers(tags.opener, tags.closer, ending, is_open=self.thinking is Thinking.OPEN)

    @property
    def markers(self) -> tuple[str, ...]:
        """What the parser has to see, even where it is a special token. There are none if no parser is needed."""
        tags = self.format.thinking
        for_thinking = () if self.thinking is Thinking.OFF else tags.markers or (tags.opener, tags.closer)
        return for_thinking + (self.format.markers if self.reads_calls else ())
