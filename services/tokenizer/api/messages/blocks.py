"""Anthropic's turns and their content blocks, as the messages of a chat.

A block's class has the fields of all the types that may stand in its place, and `type` says which of them are read.
"""

import itertools
import re
from collections.abc import Iterable, Iterator
from typing import Literal

import orjson
from pydantic import Field

from kvrelay.services.tokenizer import job
from kvrelay.services.tokenizer.api.http.fields import Body, Items, JsonObject
from kvrelay.services.tokenizer.api.http.thinking import EffortUpdate
from kvrelay.services.tokenizer.api.media import image_at, note_for_media
from kvrelay.services.tokenizer.bounded_json import is_too_deep
from kvrelay.services.tokenizer.ignored import Ignored, Reason
from kvrelay.services.tokenizer.limits import MAX_CONTENT_BLOCKS, MAX_SCHEMA_DEPTH
from kvrelay.shared.errors import RequestError, invalid

# This line differs in every request, and comes first, so no page after it could ever hit.
_BILLING_LINE = re.compile(r"\s*+x-anthropic-billing-header:.*\n*", re.IGNORECASE)


class TextBlock(Body):
    hints = ("cache_control", "citations")

    type: str = Field(description="Only text is read here.")
    text: str = ""

    def to_text(self, path: str) -> str:
        if self.type != "text":
            raise self.refusal(path)
        return self.text

    def refusal(self, path: str) -> RequestError:
        if self.type == "image":  # At these words, Claude Code takes the image out of its conversation and goes on.
            return invalid(f"{path}: Could not process image, since none is read in this place", path)
        return invalid(f"{path}: a block of the type {self.type[:64]!r} is not supported here", path)


class DocumentSource(Body):
    """The source of a document or of an image."""

    labels = ("media_type", "file_id")

    type: str = Field(description="For a document, text or content. For an image, base64 or url.")
    data: str = ""
    url: str = ""
    content: str | Items[TextBlock] = ""

    @property
    def is_text(self) -> bool:
        return self.type in ("text", "content")

    def to_text(self, path: str) -> str:
        if not self.is_text:
            raise invalid(f"{path}: a document is read only if its source is text or content, not a PDF", path)
        return self.data or text_of(self.content, f"{path}.content")

    def to_image(self, path: str) -> job.Image:
        is_bare = self.type == "base64" and self.data and not self.data.startswith("data:")
        return image_at(f"data:;base64,{self.data}" if is_bare else self.url or self.data, path)


class ResultBlock(TextBlock):
    """A block that becomes text or an image."""

    type: str = Field(description="text, image, document, search_result or tool_reference.")
    title: str = ""
    context: str = ""
    source: str | DocumentSource = ""
    content: str | Items[TextBlock] = ""
    tool_name: str = ""

    def to_part(self, path: str) -> job.Part:
        if self.type != "image":
            return self.to_text(path)
        return image_at(self.source, path) if isinstance(self.source, str) else self.source.to_image(path)

    def to_result_part(self, path: str, ignored: Ignored, takes_images: bool) -> job.Part:
        is_file = self.type == "document" and isinstance(self.source, DocumentSource) and not self.source.is_text
        if is_file or (self.type == "image" and not takes_images):
            return note_for_media(self.type, ignored, takes_images)
        return self.to_part(path)

    def to_text(self, path: str) -> str:
        match self.type, self.source, self.content:
            case "document", DocumentSource() as source, _:
                return _lines([self.title, self.context, source.to_text(f"{path}.source")])
            case "search_result", str(source), str() | list() as content:
                return _lines([self.title, source, text_of(content, f"{path}.content")])
            case "tool_reference", _, _:  # Every tool is in the prompt already.
                return f"The tool {self.tool_name} is available."
        return super().to_text(path)


class ContentBlock(ResultBlock):
    """A block of a turn, which may also be thinking, a tool's call or its result."""

    labels = ("signature", "data", "caller", "parsed_output", "index")

    type: str = Field(description="Also thinking, redacted_thinking, tool_use and tool_result.")
    thinking: str = ""
    id: str = ""
    name: str = ""
    input: JsonObject = {}
    tool_use_id: str = ""
    content: str | Items[ResultBlock] | JsonObject = ""  # type: ignore[assignment]
    is_error: bool = False
    status: Literal["completed", "failed"] = "completed"

    @property
    def is_of_hosted_tool(self) -> bool:
        """A conversation that began at Anthropic may hold the calls and results of tools that ran there."""
        return self.type.endswith(("_tool_use", "_tool_result"))

    def to_call(self, index: int, path: str) -> job.ToolCall:
        if not self.name:
            raise invalid(f"{path}.name is required", f"{path}.name")
        if is_too_deep(self.input):
            raise invalid(f"{path}.input is nested more than {MAX_SCHEMA_DEPTH} levels deep", f"{path}.input")
        return job.ToolCall(index, self.id, self.name, orjson.dumps(self.input).decode())

    def to_result(self, path: str, ignored: Ignored, takes_images: bool) -> job.Message:
        if isinstance(self.content, dict):
            raise invalid(f"{path}.content must be text or a list of blocks", f"{path}.content")
        blocks = [ResultBlock(type="text", text=self.content)] if isinstance(self.content, str) else self.content
        parts = _joined(
            block.to_result_part(f"{path}.content[{place}]", ignored, takes_images)
            for place, block in enumerate(blocks)
        )
        if self.is_error or self.status == "failed":  # A template has no field for a tool's failure.
            if parts and isinstance(parts[0], str):
                parts[0] = f"Error: {parts[0]}"
            else:
                parts.insert(0, "Error: ")
        return job.Message.of_parts("tool", parts, tool_call_id=self.tool_use_id)


class Turn(Body):
    hints = ("cache_control",)

    role: Literal["user", "assistant", "system"]
    content: str | Items[ContentBlock] = ""
    clear_at: Literal["never", "next_user_message"] = Field("never", description="When a system turn is left out.")
    output_config: EffortUpdate | None = Field(None, description="The last effort holds for the whole prompt.")


_Blocks = Iterable[tuple[str, ContentBlock]]
"""Each block comes with its path in the request."""


def check_block_count(body: JsonObject) -> None:
    """Counts a body's blocks before they are validated, since each becomes an object with many fields."""
    count = 0
    turns = body.get("messages")
    holders = [{"content": body.get("system")}, *(turns if isinstance(turns, list) else ())]
    while holders:
        holder = holders.pop()
        if isinstance(holder, dict):
            if isinstance(blocks := holder.get("content"), list):
                count += len(blocks)
                if count > MAX_CONTENT_BLOCKS:
                    raise invalid(f"messages and system have more than {MAX_CONTENT_BLOCKS} content blocks", "messages")
                holders += blocks
            holders.append(holder.get("source"))


def to_messages(
    system: str | list[TextBlock], turns: list[Turn], ignored: Ignored, takes_images: bool
) -> list[job.Message]:
    """Turns in a row that have one role count as one turn."""
    instructions = [system] if isinstance(system, str) else list(_texts(system, "system"))
    messages: list[job.Message] = []
    for role, run in itertools.groupby(_shown(turns), key=lambda pair: pair[1].role):
        blocks = _blocks(run, ignored)
        if role == "assistant":
            messages.append(_assistant_message(blocks))
        elif role == "user":
            messages += _user_messages(blocks, ignored, takes_images)
        elif not messages:
            instructions += [block.to_text(path) for path, block in blocks]
        elif text := _lines(block.to_text(path) for path, block in blocks):
            messages.append(job.Message(role, text))
    if text := _lines(map(_without_billing_line, instructions)):
        messages.insert(0, job.Message("system", text))
    return messages


def text_of(content: str | Iterable[TextBlock], path: str) -> str:
    return content if isinstance(content, str) else _lines(_texts(content, path))


def _texts(blocks: Iterable[TextBlock], path: str) -> Iterator[str]:
    return (block.to_text(f"{path}[{place}]") for place, block in enumerate(blocks))


def _lines(texts: Iterable[str]) -> str:
    return "\n".join(filter(None, texts))


def _joined(parts: Iterable[job.Part]) -> list[job.Part]:
    """Texts in a row become the lines of one."""
    joined: list[job.Part] = []
    for is_text, run in itertools.groupby(filter(None, parts), key=lambda part: isinstance(part, str)):
        alike = list(run)
        joined += [_lines(map(str, alike))] if is_text else alike
    return joined


def _without_billing_line(text: str) -> str:
    line = _BILLING_LINE.match(text)
    return text[line.end() :] if line else text


def _shown(turns: list[Turn]) -> Iterator[tuple[int, Turn]]:
    """The turns that have not been cleared, with their places."""
    last_of_user = max((place for place, turn in enumerate(turns) if turn.role == "user"), default=0)
    for place, turn in enumerate(turns):
        if turn.role != "system" or turn.clear_at == "never" or place >= last_of_user:
            yield place, turn


def _blocks(turns: Iterable[tuple[int, Turn]], ignored: Ignored) -> _Blocks:
    for turn_place, turn in turns:
        path = f"messages[{turn_place}].content"
        if isinstance(turn.content, str):
            yield path, ContentBlock(type="text", text=turn.content)
            continue
        for place, block in enumerate(turn.content):
            if block.is_of_hosted_tool:
                ignored.add(Reason.HOSTED_TOOL, f"messages:{block.type}")
            else:
                yield f"{path}[{place}]", block


def _assistant_message(blocks: _Blocks) -> job.Message:
    """Nothing goes between the blocks, since they are pieces of one output, whose pages the next turn should hit."""
    texts, thoughts = [], []
    calls: list[job.ToolCall] = []
    for path, block in blocks:
        if block.type == "tool_use":
            calls.append(block.to_call(len(calls), path))
        elif block.type in ("thinking", "redacted_thinking"):
            thoughts.append(block.thinking)
        else:
            texts.append(block.to_text(path))
    return job.Message("assistant", "".join(texts), calls, reasoning_content="".join(thoughts))


def _user_messages(blocks: _Blocks, ignored: Ignored, takes_images: bool) -> list[job.Message]:
    """Each result is a message of its own. They go first, since templates expect them right after the calls."""
    messages, parts = [], []
    for path, block in blocks:
        if block.type == "tool_result":
            messages.append(block.to_result(path, ignored, takes_images))
        else:
            parts.append(block.to_part(path))
    if any(parts) or not messages:
        messages.append(job.Message.of_parts("user", _joined(parts)))
    return messages
