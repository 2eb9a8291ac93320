"""The part of a body that is a conversation: messages, tools and template variables."""

from typing import Annotated, Literal

from pydantic import Field

from kvrelay.services.tokenizer import job, limits
from kvrelay.services.tokenizer.api.http.fields import Body, Items, JsonObject
from kvrelay.services.tokenizer.api.http.thinking import ThinkingFields
from kvrelay.services.tokenizer.api.http.tools import Tool, ToolCall, ToolChoice
from kvrelay.services.tokenizer.api.media import image_at


class ImageUrl(Body):
    neutral = {"detail": ("auto", "high", "original")}
    hints = ("detail",)
    labels = ("format",)

    url: str = Field("", description="A data URL, or a URL on one of --image-hosts.")


class ContentPart(Body):
    hints = ("cache_control", "prompt_cache_breakpoint")
    labels = ("signature",)

    type: Literal["text", "refusal", "thinking", "image_url"]
    text: str = ""
    refusal: str = ""
    thinking: str = ""
    image_url: str | ImageUrl = ""

    def to_part(self, path: str) -> job.Part:
        if self.type == "image_url":
            return image_at(self.image_url if isinstance(self.image_url, str) else self.image_url.url, path)
        return self.text or self.refusal


class Message(Body):
    neutral = {"function_call": (), "audio": (), "images": ([],)}
    hints = ("cache_control",)
    # Clients send back the messages that they were given, with whatever their libraries have added.
    labels = ("annotations", "parsed", "provider_specific_fields")

    role: str
    content: str | Items[ContentPart] = ""
    name: str = ""
    refusal: str = ""
    tool_calls: Items[ToolCall] = []
    tool_call_id: str = ""
    reasoning_content: str = ""
    reasoning: str = Field("", description="Another name for reasoning_content.")

    def to_message(self, path: str) -> job.Message:
        reasoning = self.reasoning_content or self.reasoning
        if isinstance(self.content, str):
            message = job.Message(self.role, self.content)
        else:
            reasoning = reasoning or "\n".join(part.thinking for part in self.content if part.type == "thinking")
            spoken = ((place, part) for place, part in enumerate(self.content) if part.type != "thinking")
            parts = [part.to_part(f"{path}.content[{place}]") for place, part in spoken]
            message = job.Message.of_parts(self.role, parts)
        message.content = message.content or self.refusal
        message.tool_calls = [call.to_call(index) for index, call in enumerate(self.tool_calls)]
        message.tool_call_id, message.reasoning_content, message.name = self.tool_call_id, reasoning, self.name
        return message


class Conversation(ThinkingFields):
    """Holds the fields of a body that make a chat's prompt."""

    neutral = {
        "functions": ([],),
        "function_call": ("none", "auto"),
        "documents": ([],),
        "chat_template": (),
        "chat_template_args": ({},),
    }

    messages: Annotated[Items[Message], Field(max_length=limits.MAX_MESSAGES)]
    tools: Annotated[Items[Tool], Field(max_length=limits.MAX_TOOLS)] = []
    tool_choice: str | ToolChoice = Field("auto", description="auto, none, required, one tool, or the allowed tools.")
    parallel_tool_calls: bool = True
    chat_template_kwargs: JsonObject = {}
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False

    def chat(self) -> job.Chat:
        thinking, effort = self.switch_and_effort()
        chat = job.Chat(
            [message.to_message(f"messages[{place}]") for place, message in enumerate(self.messages)],
            tools=[tool.to_tool() for tool in self.tools],
            parallel_tool_calls=self.parallel_tool_calls,
            template_kwargs=self.chat_template_kwargs,
            add_generation_prompt=self.add_generation_prompt,
            continue_final_message=self.continue_final_message,
            thinking=thinking,
            reasoning_effort=effort,
        )
        if isinstance(self.tool_choice, str):
            chat.tool_choice = self.tool_choice
        else:
            self.tool_choice.apply_to(chat)
        return chat
