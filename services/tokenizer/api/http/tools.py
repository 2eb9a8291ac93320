"""Tools, their calls and the choice among them, as OpenAI's chat completions have them."""

from typing import Literal, TypeVar

from pydantic import Field

from kvrelay.services.tokenizer import job
from kvrelay.services.tokenizer.api.http.fields import Body, Items, JsonObject
from kvrelay.shared.errors import invalid

T = TypeVar("T")

ToolType = Literal["function", "custom"]


class Function(Body):
    hints = ("cache_control",)

    name: str
    description: str | None = None
    parameters: JsonObject | None = None
    strict: bool = False


class InputGrammar(Body):
    syntax: Literal["lark", "regex"]
    definition: str


class InputFormat(Body):
    type: Literal["text", "grammar"]
    grammar: InputGrammar | None = None


class FreeTextTool(Body):
    name: str
    description: str | None = None
    format: InputFormat | None = None

    def constraint(self) -> job.Constraint | None:
        if self.format is None or self.format.type == "text":
            return None
        grammar = _required(self.format.grammar, "tools", "format", "grammar")
        return job.Constraint(job.ConstraintKind(grammar.syntax), grammar.definition, "tools")


class Tool(Body):
    hints = ("cache_control", "defer_loading")

    type: ToolType = "function"
    function: Function | None = None
    custom: FreeTextTool | None = None

    def to_tool(self) -> job.Tool:
        if self.type == "custom":
            custom = _required(self.custom, "tools", "tool", self.type)
            return job.Tool(custom.name, custom.description, is_custom=True, input_constraint=custom.constraint())
        function = _required(self.function, "tools", "tool", self.type)
        return job.Tool(function.name, function.description, function.parameters, function.strict)


class FunctionCall(Body):
    labels = ("parsed_arguments",)

    name: str
    arguments: str = ""


class FreeTextCall(Body):
    name: str
    input: str = ""


class ToolCall(Body):
    labels = ("index",)

    id: str = ""
    type: ToolType = "function"
    function: FunctionCall | None = None
    custom: FreeTextCall | None = None

    def to_call(self, index: int) -> job.ToolCall:
        if self.type == "custom":
            custom = _required(self.custom, "messages", "tool call", self.type)
            return job.ToolCall(index, self.id, custom.name, custom.input, is_custom=True)
        function = _required(self.function, "messages", "tool call", self.type)
        return job.ToolCall(index, self.id, function.name, function.arguments)


class ToolName(Body):
    labels = ("description", "parameters", "strict", "format")  # Some clients repeat the whole tool.

    name: str


class NamedTool(Body):
    type: ToolType = "function"
    function: ToolName | None = None
    custom: ToolName | None = None

    def tool_name(self) -> str:
        return _required(self.custom if self.type == "custom" else self.function, "tool_choice", "tool", self.type).name


class AllowedTools(Body):
    mode: Literal["auto", "required"] = "auto"
    tools: Items[NamedTool]


class ToolChoice(NamedTool):
    """One tool that must be called, or those that may be."""

    type: Literal["function", "custom", "allowed_tools"] = "function"  # type: ignore[assignment]
    allowed_tools: AllowedTools | None = Field(None, description="The prompt still shows every tool.")

    def apply_to(self, chat: job.Chat) -> None:
        if self.type != "allowed_tools":
            chat.required_tool = self.tool_name()
            return
        allowed = _required(self.allowed_tools, "tool_choice", "choice", self.type)
        chat.tool_choice = allowed.mode
        chat.allowed_tools = frozenset(tool.tool_name() for tool in allowed.tools)


def _required(part: T | None, param: str, what: str, kind: str) -> T:
    """These objects keep their content in a field that is named after their type."""
    if part is None:
        raise invalid(f"in {param}, a {what} of the type {kind} needs the field {kind}", param)
    return part
