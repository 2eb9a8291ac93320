"""Tools and the choice among them, as the Responses API has them."""

from collections.abc import Iterable
from typing import Any, Literal

from pydantic import Field, model_validator

from kvrelay.services.tokenizer import job, limits
from kvrelay.services.tokenizer.api.http.fields import Body, Items, JsonObject
from kvrelay.services.tokenizer.ignored import Ignored, Reason
from kvrelay.shared.errors import RequestError, invalid

_OWN_TYPES = ("function", "custom", "namespace")


class ResponseToolFormat(Body):
    type: Literal["text", "grammar"]
    syntax: Literal["lark", "regex"] = "lark"
    definition: str = ""


class CallableTool(Body):
    neutral = {"defer_loading": (False,), "allowed_callers": (["direct"],), "async": (False,)}
    hints = ("output_schema", "cache_control", *neutral)

    type: Literal["function", "custom"] = "function"
    name: str = ""
    description: str | None = None
    parameters: JsonObject | None = None
    strict: bool = False
    format: ResponseToolFormat | None = Field(None, description="What a custom tool's text must follow.")

    def to_tool(self, name: str, description: str | None) -> job.Tool:
        if self.type == "function":
            return job.Tool(name, description, self.parameters, self.strict)
        constraint = None
        if self.format and self.format.type == "grammar":
            constraint = job.Constraint(job.ConstraintKind(self.format.syntax), self.format.definition, "tools")
        return job.Tool(name, description, is_custom=True, input_constraint=constraint)

    def to_json(self) -> JsonObject:
        tool: JsonObject = {"type": self.type, "name": self.name, "description": self.description}
        if self.type == "function":
            return tool | {"parameters": self.parameters, "strict": self.strict}
        if self.format and self.format.type == "grammar":
            tool["format"] = {"type": "grammar", "syntax": self.format.syntax, "definition": self.format.definition}
        return tool


class ResponseTool(CallableTool):
    type: str = Field("function", description="function, custom or namespace. Others are left out.")  # type: ignore[assignment]
    tools: Items[CallableTool] = Field([], description="The tools of a namespace.")

    @model_validator(mode="before")
    @classmethod
    def _skip_hosted_fields(cls, given: Any) -> Any:
        return _only_type_if_hosted(given)

    @property
    def is_hosted(self) -> bool:
        """OpenAI runs some of these, and has trained its models on the others."""
        return self.type not in _OWN_TYPES

    def to_json(self) -> JsonObject:
        if self.is_hosted:
            return {"type": self.type}
        if self.type != "namespace":
            return super().to_json()
        tools = [tool.to_json() for tool in self.tools]
        return {"type": self.type, "name": self.name, "description": self.description or "", "tools": tools}


class ChosenTool(Body):
    labels = ("description", "parameters", "strict", "format")  # Some clients repeat the whole tool.

    type: str = Field("function", description="function, custom or namespace.")
    name: str = ""
    namespace: str = ""

    @model_validator(mode="before")
    @classmethod
    def _skip_hosted_fields(cls, given: Any) -> Any:
        is_allowed_tools = isinstance(given, dict) and given.get("type") == "allowed_tools"
        return given if is_allowed_tools else _only_type_if_hosted(given)

    def to_json(self) -> JsonObject:
        return {"type": self.type, "name": self.name} | ({"namespace": self.namespace} if self.namespace else {})


class ResponseToolChoice(ChosenTool):
    """One tool that must be called, or those that may be."""

    type: str = Field("function", description="function, custom or allowed_tools.")
    mode: Literal["auto", "required"] = "auto"
    tools: Items[ChosenTool] = Field([], description="The prompt still shows every tool.")

    def to_json(self) -> JsonObject:
        if self.type != "allowed_tools":
            return super().to_json()
        return {"type": self.type, "mode": self.mode, "tools": [tool.to_json() for tool in self.tools]}


def full_name(namespace: str, name: str) -> str:
    """Templates know no namespaces, so the model sees both as one name."""
    return f"{namespace}.{name}" if namespace else name


class Toolbox:
    """One request's tools as the model sees them, and the way back from their names to the client's."""

    def __init__(self, given: Iterable[ResponseTool], ignored: Ignored) -> None:
        self.tools: list[job.Tool] = []
        self._namespaces: dict[str, str] = {}  # The keys are full names.
        self._hosted_types: list[str] = []
        for tool in given:
            if tool.is_hosted:
                self._hosted_types.append(tool.type)
                ignored.add(Reason.HOSTED_TOOL, f"tools:{tool.type[:100]}")
            elif tool.type == "namespace":
                self._add_namespace(tool)
            else:
                self.tools.append(tool.to_tool(tool.name, tool.description))

    def name_fields(self, name: str) -> JsonObject:
        """The fields by which a call names the tool that the model knows as `name`."""
        if namespace := self._namespaces.get(name):
            return {"name": name.removeprefix(f"{namespace}."), "namespace": namespace}
        return {"name": name}

    def apply_choice(self, choice: str | ResponseToolChoice, chat: job.Chat) -> None:
        """Refuses a choice that only a hosted tool could satisfy."""
        if isinstance(choice, str):
            if choice == "required" and self._hosted_types and not self.tools:
                raise _forced_hosted_tool(self._hosted_types[0])
            chat.tool_choice = choice
        elif choice.type == "allowed_tools":
            chat.tool_choice = choice.mode
            chat.allowed_tools = frozenset(name for tool in choice.tools for name in self._names_of(tool))
            hosted_types = [tool.type for tool in choice.tools if tool.type not in _OWN_TYPES]
            if choice.mode == "required" and hosted_types and not chat.allowed_tools:
                raise _forced_hosted_tool(hosted_types[0])
        elif choice.type == "namespace":
            chat.tool_choice, chat.allowed_tools = "required", frozenset(self._names_of(choice))
        elif choice.type in _OWN_TYPES:
            chat.required_tool = full_name(choice.namespace, choice.name)
        else:
            raise _forced_hosted_tool(choice.type)

    def _add_namespace(self, namespace: ResponseTool) -> None:
        limits.check_count(namespace.name, limits.MAX_ID_CHARS, "tools", "characters in a namespace's name")
        for place, tool in enumerate(namespace.tools):
            name, description = full_name(namespace.name, tool.name), tool.description
            if namespace.description and place == 0:  # It is said once, ahead of the namespace's tools.
                description = f"{namespace.description}\n\n{description or ''}".rstrip()
            self._namespaces[name] = namespace.name
            self.tools.append(tool.to_tool(name, description))
        limits.check_count(self.tools, limits.MAX_TOOLS, "tools")

    def _names_of(self, chosen: ChosenTool) -> list[str]:
        if chosen.type == "namespace":
            return [name for name, namespace in self._namespaces.items() if namespace == chosen.name]
        return [full_name(chosen.namespace, chosen.name)] if chosen.type in _OWN_TYPES else []


def _only_type_if_hosted(given: Any) -> Any:
    """A hosted tool is reported as a whole, so its fields are neither checked nor reported."""
    if isinstance(given, dict) and isinstance(kind := given.get("type"), str) and kind not in _OWN_TYPES:
        return {"type": kind}
    return given


def _forced_hosted_tool(kind: str) -> RequestError:
    return invalid(f"tool_choice forces a {kind[:64]!r} tool, which kvrelay cannot run", "tool_choice")
