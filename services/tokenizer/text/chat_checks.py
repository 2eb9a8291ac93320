"""What a conversation must be before a template sees it, and how much work it is."""

from kvrelay.services.tokenizer import limits
from kvrelay.services.tokenizer.bounded_json import ValueBudget, check_schema
from kvrelay.services.tokenizer.job import Chat, Image
from kvrelay.services.tokenizer.text.formats.output import TOOL_NAME
from kvrelay.shared.errors import invalid

SYSTEM_ROLES = ("system", "developer")

_ROLES = (*SYSTEM_ROLES, "user", "assistant", "tool")
# These are arguments of transformers' renderer, which a request's template variables must not set.
_RESERVED_VARIABLES = {
    *("messages", "conversations", "tools", "chat_template", "return_assistant_tokens_mask"),
    *("add_generation_prompt", "continue_final_message"),
}

# A turn is counted as far more than it usually costs, because some templates go through all turns for each one.
_TURN_SIZE = 1024
_VALUE_SIZE = 16
_CHARS_PER_SIZE = 16


def count_chars(chat: Chat) -> int:
    """The characters of all that a template may write, its JSON objects aside."""
    count = sum(len(tool.description or "") for tool in chat.tools)
    count += sum(len(tool.input_constraint.value) for tool in chat.tools if tool.input_constraint)
    for message in chat.messages:
        count += len(message.content) + len(message.reasoning_content) + len(message.name) + len(message.tool_call_id)
        for call in message.tool_calls:
            count += len(call.id) + len(call.name) + len(call.arguments)
    return count


def chat_size(chat: Chat, num_chars: int, num_json_values: int = 0) -> int:
    """The size of a step that checks or renders the conversation."""
    num_turns = len(chat.messages) + len(chat.tools) + sum(len(message.tool_calls) for message in chat.messages)
    return num_turns * _TURN_SIZE + num_json_values * _VALUE_SIZE + num_chars // _CHARS_PER_SIZE


def check_chat(chat: Chat) -> int:
    """Returns how many JSON values its template variables, its tools and its calls hold."""
    budget = ValueBudget(limits.MAX_CHAT_JSON_VALUES)
    _check_messages(chat, budget)
    if chat.continue_final_message and chat.add_generation_prompt:
        raise invalid("continue_final_message and add_generation_prompt exclude each other", "add_generation_prompt")
    if chat.template_kwargs:
        _check_variables(chat, budget)
    _check_tools(chat, budget)
    return budget.spent


def _check_messages(chat: Chat, budget: ValueBudget) -> None:
    if not chat.messages:
        raise invalid("messages is empty", "messages")
    limits.check_count(chat.messages, limits.MAX_MESSAGES, "messages")
    for place, message in enumerate(chat.messages):
        if message.role not in _ROLES:
            raise invalid(f"messages[{place}].role must be one of {', '.join(_ROLES)}", "messages")
        if message.parts and message.role not in ("user", "tool"):
            param = next(part.param for part in message.parts if isinstance(part, Image))
            raise invalid(f"{param}: only a user's message or a tool's result may hold an image", param)
    calls = [call for message in chat.messages for call in message.tool_calls]
    limits.check_count(calls, limits.MAX_TOOL_CALLS, "messages", "tool calls")
    for call in calls:
        if not call.is_custom:
            budget.spend(call.arguments.encode(), "messages")


def _check_variables(chat: Chat, budget: ValueBudget) -> None:
    param = "chat_template_kwargs"
    data = check_schema(chat.template_kwargs, param)
    budget.spend(data, param)
    if reserved := _RESERVED_VARIABLES & chat.template_kwargs.keys():
        raise invalid(f"{param} may not set {min(reserved)}", param)
    if len(data) * len(chat.messages) > (limit := limits.MAX_REPEATED_VARIABLE_BYTES):
        raise invalid(f"the bytes of {param} times the number of messages may be {limit} at most", param)


def _check_tools(chat: Chat, budget: ValueBudget) -> None:
    limits.check_count(chat.tools, limits.MAX_TOOLS, "tools")
    names = set()
    for place, tool in enumerate(chat.tools):
        if not TOOL_NAME.fullmatch(tool.name) or tool.name in names:
            raise invalid(f"tools[{place}] needs a name of its own: up to 128 letters, digits and `_.:/-`", "tools")
        names.add(tool.name)
        budget.spend(check_schema(tool.parameters, f"tools[{place}].parameters"), "tools")
        if tool.input_constraint:
            check_schema(tool.input_constraint.value, tool.input_constraint.param)
    if chat.tool_choice not in ("auto", "none", "required"):
        raise invalid("tool_choice must be auto, none or required, or name a tool", "tool_choice")
    if chat.tool_choice == "required" and not names:
        raise invalid("tool_choice requires a call, but tools is empty", "tool_choice")
    if chat.required_tool is not None and chat.required_tool not in names:
        raise invalid(f"tool_choice names {chat.required_tool[:128]!r}, which is not among tools", "tool_choice")
    if chat.allowed_tools is None:
        return
    if unknown := chat.allowed_tools - names:
        raise invalid(f"tool_choice allows {min(unknown)[:128]!r}, which is not among tools", "tool_choice")
    if chat.tool_choice == "required" and not chat.allowed_tools:
        raise invalid("tool_choice requires a call, but allows no tool", "tool_choice")
    if chat.required_tool is not None and chat.required_tool not in chat.allowed_tools:
        raise invalid(f"tool_choice names {chat.required_tool!r}, but does not allow it", "tool_choice")
