"""The fields by which a request to any route that generates can change its answer.

Each API spells these in its own way, and users carry a spelling from one route to another. A route that lacks one of
them refuses it, since a request that was served without it would get another answer than it asked for.
"""

from typing import Any

# These only change how a conversation is written as a prompt.
TEMPLATE_FIELDS: dict[str, tuple[Any, ...]] = {
    "add_generation_prompt": (True,),
    "continue_final_message": (False,),
    "chat_template_kwargs": ({},),
    "chat_template_args": ({},),
    "parallel_tool_calls": (True,),
    **dict.fromkeys(("chat_template", "reasoning_effort", "reasoning", "enable_thinking", "thinking", "think"), ()),
}

ANSWER_FIELDS: dict[str, tuple[Any, ...]] = {
    **TEMPLATE_FIELDS,
    # These make the prompt.
    **dict.fromkeys(("prompt", "input", "instructions", "system", "suffix", "previous_response_id"), ("",)),
    **dict.fromkeys(("messages", "tools", "functions", "documents"), ([],)),
    **dict.fromkeys(("tool_choice", "function_call"), ("auto", "none")),
    **dict.fromkeys(("conversation", "prompt_embeds", "lora_path", "truncate_prompt_tokens"), ()),
    "truncation": ("disabled",),
    "truncation_side": ("left",),
    "add_special_tokens": (False,),
    # These end or limit the output.
    **dict.fromkeys(("max_tokens", "max_completion_tokens", "max_output_tokens"), ()),
    **dict.fromkeys(("thinking_budget", "thinking_token_budget", "thinking_budget_tokens"), (-1,)),
    "stop_sequences": ([],),
    # These constrain it.
    "response_format": ({"type": "text"},),
    "text": ({}, {"format": {"type": "text"}}),
    **dict.fromkeys(("structured_outputs", "output_config"), ({},)),
    **dict.fromkeys(("output_format", "guided_json", "guided_regex", "guided_choice", "guided_grammar"), ()),
    **dict.fromkeys(("grammar", "json_schema", "regex", "ebnf", "structural_tag", "guided_whitespace_pattern"), ()),
    # These choose its tokens, or add to it.
    **dict.fromkeys(("n", "best_of", "length_penalty", "typical_p", "repeat_penalty"), (1,)),
    **dict.fromkeys(("use_beam_search", "echo"), (False,)),
    **dict.fromkeys(("audio", "web_search_options", "moderation"), ()),
    "mirostat": (0,),
    **dict.fromkeys(("return_hidden_states", "return_prompt_hidden_states"), (False,)),
    "modalities": (["text"],),
}
"""Each field comes with those of its values, if any, that ask for nothing. See `Body.neutral`."""
