"""The part of a body that is a conversation: messages, tools and template variables."""

from typing import Annotated, Literal

from pydantic import Field

from kvrelay.services.tokenizer import job, limits
from kvrelay.services.tokenizer.api.http.fields import Body, Items, JsonObject


class ContentPart(Body):
    labels = ("cache_control",)

    type: Literal["text", "refusal"]
    text: str = ""
    refusal: str = ""


class FunctionCall(Body):
    labels = ("parsed_arguments",)

    name: str
    arguments: str = ""


class ToolCall(Body):
    labels = ("index",)

    id: str = ""
    type: Literal["function"] = "function"
    function: FunctionCall


class Message(Body):
    # Clients send back the messages that they were given, with whatever their libraries have added.
    labels = ("annotations", "parsed", "cache_control", "provider_specific_fields")

    role: str
    content: str | Items[ContentPart] = ""
    name: str = ""
    refusal: str = ""
    tool_calls: Items[ToolCall] = []
    tool_call_id: str = ""
    reasoning_content: str = ""

    def to_message(self) -> job.Message:
        content = self.content
        text = content if isinstance(content, str) else "\n".join(part.text or part.refusal for part in content)
        calls = [
            job.ToolCall(index, call.id, call.function.name, call.function.arguments)
            for index, call in enumerate(self.tool_calls)
        ]
        return job.Message(self.role, text or self.refusal, calls, self.tool_call_id, self.reasoning_content, self.name)


class Function(Body):
    name: str
    description: str | None = None
    parameters: JsonObject | None = None
    strict: bool = False


class Tool(Body):
    type: Literal["function"] = "function"
    function: Function


class Conversation(Body):
    messages: Annotated[Items[Message], Field(max_length=limits.MAX_MESSAGES)]
    tools: Annotated[Items[Tool], Field(max_length=limits.MAX_TOOLS)] = []
    tool_choice: str | Tool = Field("auto", description="auto, none, required, or a tool with only its name.")
    parallel_tool_calls: bool = True
    chat_template_kwargs: JsonObject = {}
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False

    def chat(self) -> job.Chat:
        functions = [tool.function for tool in self.tools]
        choice = self.tool_choice
        return job.Chat(
            [message.to_message() for message in self.messages],
            tools=[job.Tool(each.name, each.description, each.parameters, each.strict) for each in functions],
            tool_choice=choice if isinstance(choice, str) else "auto",
            required_tool=None if isinstance(choice, str) else choice.function.name,
            parallel_tool_calls=self.parallel_tool_calls,
            template_kwargs=self.chat_template_kwargs,
            add_generation_prompt=self.add_generation_prompt,
            continue_final_message=self.continue_final_message,
        )
