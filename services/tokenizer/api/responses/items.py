"""Input items as a client may write them, and their tidy form.

The tidy form is the JSON that the API itself gives out. Input, stored and output items all have it, so a conversation
reads the same whether the client resends it or names a previous response.
"""

import base64
import contextlib
import typing
from typing import Any, Literal

import orjson
from pydantic import Field, model_validator

from kvrelay.services.tokenizer.api.http.fields import Body, Items, JsonObject
from kvrelay.services.tokenizer.api.http.thinking import EffortUpdate
from kvrelay.services.tokenizer.api.media import image_at, note_for_media
from kvrelay.services.tokenizer.api.responses.tools import ResponseTool
from kvrelay.services.tokenizer.ignored import Ignored, Reason
from kvrelay.shared.errors import invalid

Item = JsonObject
"""An item in its tidy form."""

Role = Literal["user", "assistant", "system", "developer"]

CALL_TYPES = ("function_call", "custom_tool_call")
RESULT_TYPES = ("function_call_output", "custom_tool_call_output")
IMAGE_TYPE = "input_image"

_TEXT_TYPES = ("input_text", "output_text", "text", "reasoning_text", "summary_text", "refusal")
_FILE_TYPES = ("input_file", "input_audio")
_PACKED_PREFIX = "kvrelay:"


class ItemPart(Body):
    labels = (
        *("annotations", "logprobs", "parsed"),
        *("detail", "file_id", "file_data", "file_url", "filename"),
    )
    hints = ("cache_control", "prompt_cache_breakpoint")

    type: str = Field(default="input_text", description="Only text and images are read.")
    text: str = ""
    refusal: str = ""
    image_url: str = Field(default="", description="A data URL, or a URL on one of --image-hosts.")


class InputItem(Body):
    """An item of the input. It has the fields of every type of item, and `type` says which of them are read."""

    # Clients send back the items that they were given, with whatever their libraries have added.
    labels = (
        *("status", "phase", "created_by", "caller", "async", "parsed_arguments", "provider_data"),
        "internal_chat_message_metadata_passthrough",
    )

    type: str = Field("", description="By default a message, or with only an id an item_reference.")
    id: str = ""
    role: Role | None = None
    content: str | Items[ItemPart] = ""
    summary: Items[ItemPart] = []
    encrypted_content: str = ""
    call_id: str = ""
    name: str = ""
    namespace: str = ""
    arguments: str = ""
    input: str = ""
    output: str | Items[ItemPart] = ""
    author: str = Field("", description="The sender of an agent_message.")
    recipient: str = ""
    tools: Items[ResponseTool] = Field([], description="The tools that an additional_tools item adds.")
    reasoning: EffortUpdate | None = Field(None, description="The effort that a configuration_update sets.")

    @model_validator(mode="before")
    @classmethod
    def _skip_hosted_fields(cls, given: Any) -> Any:
        if isinstance(given, dict) and isinstance(kind := given.get("type"), str) and _is_of_hosted_tool(kind):
            return {"type": kind}
        return given

    @property
    def is_left_out(self) -> bool:
        return _is_of_hosted_tool(self.type)

    def tidy(self, path: str, ignored: Ignored, takes_images: bool) -> Item | None:
        """None if the item is left out. `path` is its place in the request."""
        kind = self.type or ("item_reference" if self.id and self.role is None else "message")
        if self.is_left_out:
            ignored.add(Reason.HOSTED_TOOL, f"input:{kind[:100]}")
            return None
        item: Item = {"type": kind} | self._fields(kind, path, ignored, takes_images)
        return item | {"id": self.id} if self.id else item

    def _fields(self, kind: str, path: str, ignored: Ignored, takes_images: bool) -> JsonObject:
        match kind:
            case "message" if self.role == "user":
                return message_fields("user", []) | {"content": _input_parts(self.content, f"{path}.content")}
            case "message":
                _require(self.role, f"{path}.role")
                return message_fields(typing.cast(Role, self.role), _texts(self.content, f"{path}.content"))
            case "agent_message":
                texts = [f"From {self.author} to {self.recipient}:", *_texts(self.content, f"{path}.content")]
                return {"type": "message"} | message_fields("user", texts)
            case "reasoning":
                return reasoning_fields(self._thinking(path, ignored))
            case "function_call" | "custom_tool_call":
                _require(self.name, f"{path}.name")
                fields = {"call_id": self.call_id, "name": self.name, "status": "completed"}
                fields |= {"arguments": self.arguments} if kind == "function_call" else {"input": self.input}
                return fields | {"namespace": self.namespace} if self.namespace else fields
            case "function_call_output" | "custom_tool_call_output":
                parts = _input_parts(_with_notes(self.output, ignored, takes_images), f"{path}.output")
                has_images = any(part["type"] == IMAGE_TYPE for part in parts)
                output = parts if has_images else "\n".join(part["text"] for part in parts)
                return {"call_id": self.call_id, "output": output, "status": "completed"}
            case "item_reference":
                _require(self.id, f"{path}.id")
                return {}
            case "additional_tools":
                return {"role": "developer", "tools": [tool.to_json() for tool in self.tools]}
            case "configuration_update":
                return {"reasoning": {"effort": self.reasoning.effort if self.reasoning else None}}
        raise invalid(f"{path}: an item of the type {kind[:64]!r} is not supported", f"{path}.type")

    def _thinking(self, path: str, ignored: Ignored) -> str:
        """The thinking itself if the client has kept it in either form, and otherwise its summary."""
        if text := "".join(_texts(self.content, f"{path}.content")):
            return text
        if self.encrypted_content:
            if (unpacked := _unpack_thinking(self.encrypted_content)) is not None:
                return unpacked
            ignored.add(Reason.HINT, "input[].encrypted_content")  # Only the server that wrote it can read it.
        return "\n\n".join(_texts(self.summary, f"{path}.summary"))


def message_fields(role: Role, texts: list[str]) -> JsonObject:
    if role == "assistant":
        content = [{"type": "output_text", "text": text, "annotations": []} for text in texts]
    else:
        content = [{"type": "input_text", "text": text} for text in texts]
    return {"role": role, "content": content, "status": "completed"}


def reasoning_fields(text: str) -> JsonObject:
    return {"summary": [], "content": [{"type": "reasoning_text", "text": text}]}


def dump_item(item: Item) -> bytes:
    """Copied, because orjson's result holds on to at least 4 KiB, and a conversation may have thousands of items."""
    return bytes(memoryview(orjson.dumps(item)))


def pack_thinking(text: str) -> str:
    """For `encrypted_content`, which is all that some clients send back. It hides nothing that the item shows."""
    return _PACKED_PREFIX + base64.b64encode(text.encode()).decode()


def _unpack_thinking(packed: str) -> str | None:
    if packed.startswith(_PACKED_PREFIX):
        with contextlib.suppress(ValueError):
            return base64.b64decode(packed.removeprefix(_PACKED_PREFIX), validate=True).decode()
    return None


def _is_of_hosted_tool(kind: str) -> bool:
    """A conversation that began at OpenAI may hold the calls and results of tools that kvrelay leaves out."""
    if kind in CALL_TYPES or kind in RESULT_TYPES:
        return False
    return kind.endswith(("_call", "_output")) or kind.startswith("mcp_")


def _with_notes(output: str | list[ItemPart], ignored: Ignored, takes_images: bool) -> str | list[ItemPart]:
    """A tool's result, with a note for each part that the model cannot read."""
    if isinstance(output, str):
        return output
    unread = _FILE_TYPES if takes_images else (*_FILE_TYPES, IMAGE_TYPE)
    return [
        ItemPart(text=note_for_media(part.type, ignored, takes_images)) if part.type in unread else part
        for part in output
    ]


def _input_parts(content: str | list[ItemPart], path: str) -> list[JsonObject]:
    if isinstance(content, str):
        return [{"type": "input_text", "text": content}]
    return [_input_part(part, f"{path}[{place}]") for place, part in enumerate(content)]


def _input_part(part: ItemPart, path: str) -> JsonObject:
    if part.type == IMAGE_TYPE:
        return {"type": IMAGE_TYPE, "image_url": image_at(part.image_url, path).source, "detail": "auto"}
    return {"type": "input_text", "text": _text(part, path)}


def _texts(content: str | list[ItemPart], path: str) -> list[str]:
    if isinstance(content, str):
        return [content]
    return [_text(part, f"{path}[{place}]") for place, part in enumerate(content)]


def _text(part: ItemPart, path: str) -> str:
    if part.type not in _TEXT_TYPES:
        raise invalid(f"{path}.type is {part.type[:64]!r}, which is not read in this place", f"{path}.type")
    return part.text or part.refusal


def _require(value: object, param: str) -> None:
    if not value:
        raise invalid(f"{param} is required", param)
