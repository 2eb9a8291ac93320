"""The part of a body that is a conversation: messages, tools and template variables."""

from typing import Annotated, Literal

from pydantic import Field

from kvrelay.services.tokenizer import job, limits
from kvrelay.services.tokenizer.api.http.fields import Body, Items, JsonObject
from kvrelay.services.tokenizer.api.http.thinking import ThinkingFields
from kvrelay.services.tokenizer.api.http.tools import Tool, ToolCall, ToolChoice


class ContentPart(Body):
    hints = ("cache_control", "prompt_cache_breakpoint")
    labels = ("signature",)

    type: Literal["text", "refusal", "thinking"]
    text: str = ""
    refusal: str = ""
    thinking: str = ""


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

    def to_message(self) -> job.Message:
        text, reasoning = self.content, self.reasoning_content or self.reasoning
        if not isinstance(text, str):
            reasoning = reasoning or "\n".join(part.thinking for part in text if part.type == "thinking")
            text = "\n".join(part.text or part.refusal for part in text if part.type != "thinking")
        calls = [call.to_call(index) for index, call in enumerate(self.tool_calls)]
        return job.Message(self.role, text or self.refusal, calls, self.tool_call_id, reasoning, self.name)


class Conversation(ThinkingFields):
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
            [message.to_message() for message in self.messages],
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
