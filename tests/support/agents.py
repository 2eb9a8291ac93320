"""What tests of agents' APIs share: templates with tools, a tool, and services that call it.

The tiny model has random weights, so on real workers it calls a tool only when it is forced to. The grammar then makes
the call well-formed, and the tool's schema keeps it short. For a call that the model chooses, use `scripted_door`.
"""

import contextlib
import itertools
import json
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.support.models import tiny_model
from tests.support.programs import wait_until
from tests.support.stack import PAGE_SIZE, Stack

MODEL = "tiny"
# A turn is written the same whether it is the last or not, so each prompt of a loop starts with the one before.
TEMPLATE = (
    "{% if tools %}<|im_start|>system\nTools:{% for tool in tools %}\n{{ tool.function | tojson }}{% endfor %}"
    "<|im_end|>\n{% endif %}"
    "{% for message in messages %}<|im_start|>{{ message.role }}\n"
    "{{ message.content }}"
    "{% for call in message.tool_calls or [] %}<tool_call>\n"
    '{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}\n</tool_call>'
    "{% endfor %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
# This is for scripted doors. The tiny model would start to think, and never end.
THINKING_TEMPLATE = TEMPLATE.replace(
    "{{ message.content }}",
    "{% if message.reasoning_content %}<think>{{ message.reasoning_content }}</think>{% endif %}{{ message.content }}",
)
CITIES = ["Oslo", "東京"]
WEATHER_SCHEMA = {
    "type": "object",
    "properties": {"city": {"enum": CITIES}},
    "required": ["city"],
    "additionalProperties": False,
}


def written_call(name, **arguments):
    """A call as TEMPLATE's model writes it."""
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments}, ensure_ascii=False)}\n</tool_call>"


def last_prompt(door):
    """The text that a scripted door's workers were last given."""
    token_bytes = door.pipeline.model.vocabulary.token_bytes
    return b"".join(token_bytes[token_id] for token_id in door.fleet.requests[-1].prompt.token_ids).decode()


def assert_each_turn_hit(turns):
    """`turns` has each turn's prompt tokens and cached tokens. Every full page of the prompt before must have hit."""
    assert len(turns) >= 3
    for (prompt_before, _), (prompt, cached) in itertools.pairwise(turns):
        assert prompt_before // PAGE_SIZE * PAGE_SIZE <= cached < prompt, turns


@contextlib.contextmanager
def agent_stack(folder):
    """A store, a front door and two decode workers. Tests share one through the `agents` fixture."""
    door_args = ["--chat-template", TEMPLATE, "--served-model-name", MODEL]
    stack = Stack(tiny_model(), folder, prefill=0, decode=2, door_args=door_args)
    stack.orders = folder / "orders"
    _order(stack, "")
    for worker in stack.decodes:
        worker.program = ["-P", str(Path(__file__).with_name("sabotaged_worker.py"))]
        worker.env = os.environ | {"ORDERS": str(stack.orders)}
    with stack:
        yield stack


@contextlib.contextmanager
def worker_dies(stack):
    """Kills the worker that runs the block's first request, after a few of its tokens. It is started again after."""

    def num_tokens(worker):
        return worker.metric("kvrelay_generation_tokens_total")

    def kill_in_mid_answer():
        victim = wait_until(lambda: next((each for each in before if num_tokens(each) > before[each] + 4), None), "it")
        assert victim.metric("kvrelay_num_requests_running"), "the request ended before its worker could be killed"
        victim.kill()
        _order(stack, "")
        return victim

    before = {worker: num_tokens(worker) for worker in stack.decodes}
    _order(stack, "0.3")
    try:
        with ThreadPoolExecutor(1) as killer:
            killing = killer.submit(kill_in_mid_answer)
            yield
    finally:
        _order(stack, "")
    killing.result().start()
    stack.wait_ready()


def _order(stack, text):
    """See sabotaged_worker.py."""
    draft = stack.orders.with_suffix(".draft")
    draft.write_text(text)
    draft.replace(stack.orders)
