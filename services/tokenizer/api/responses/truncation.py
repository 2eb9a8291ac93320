"""`truncation: auto`, which drops a conversation's oldest turns until it fits the context.

Cutting tokens would lose the instructions and the tools. Cutting as little as possible would change the prompt's start
at every turn, so that none would hit the cache. So the places to cut are far apart, and are counted from the start.
"""

import dataclasses
import itertools
import math

from kvrelay.services.tokenizer.job import Chat, Job, Message
from kvrelay.services.tokenizer.requests.model import ServedModel
from kvrelay.services.tokenizer.requests.prompts import tokenize
from kvrelay.services.tokenizer.steps import run_step
from kvrelay.services.tokenizer.text.chat_checks import SYSTEM_ROLES, count_chars

# Cuts are as many characters apart as the context has tokens, which is about a quarter of it. No text fits the context
# in more than this many such stretches, so longer conversations are not even tokenized.
_MAX_STRETCHES = 16
_OUTPUT_DIVISOR = 8  # Without max_output_tokens, the output is left an eighth of the context.
_MESSAGE_CHARS = 16  # A template adds about this many characters to each message.
_PLACEHOLDER_CHARS = 4  # An image counts like a text of as many tokens.


async def truncated(model: ServedModel, job: Job, max_len: int, tenant: str) -> Job:
    """The job with as much as fits. If not even its last turn does, the pipeline will say so."""
    chat = job.source
    assert isinstance(chat, Chat)
    room = max_len - _output_room(model, job.options.max_tokens, max_len)
    max_images = math.inf
    if images := await run_step(len(chat.messages), chat.images):
        loader = model.images.loader_for(images)
        max_images = loader.max_images
        await loader.load(images[-loader.max_images :], tenant)  # No earlier one can be kept.
    cuts = await run_step(len(chat.messages) * _MESSAGE_CHARS, lambda: _cuts(chat.messages, max_len))

    def cut_at(place: int) -> Job:
        return dataclasses.replace(job, source=dataclasses.replace(chat, messages=_kept(chat.messages, place)))

    async def fits(place: int) -> bool:
        num_images = await run_step(len(chat.messages), lambda: len(Chat(_kept(chat.messages, place)).images()))
        return num_images <= max_images and len(await tokenize(model, cut_at(place), tenant)) <= room

    low, high = 0, len(cuts) - 1  # The first cut that fits is between these.
    middle = low  # Most conversations fit whole.
    while low < high:
        if await fits(cuts[middle]):
            high = middle
        else:
            low = middle + 1
        middle = (low + high) // 2
    return cut_at(cuts[low])


def _output_room(model: ServedModel, wanted: int | None, max_len: int) -> int:
    share = max_len // _OUTPUT_DIVISOR
    if wanted is None or wanted >= max_len:
        return share
    # A limit that may be lowered is only a client's built-in default, for which the conversation should not give way.
    return min(wanted, share) if model.clamps_max_tokens else wanted


def _cuts(messages: list[Message], stretch: int) -> list[int]:
    """The places at which the kept turns may start, in order. None parts a call from its results."""
    *offsets, total = itertools.accumulate(map(_length, messages), initial=0)
    starts = [place for place, message in enumerate(messages) if message.role != "tool" or place == 0]
    firsts = [next(run) for _, run in itertools.groupby(starts, key=lambda place: offsets[place] // stretch)]
    cuts = [place for place in firsts if total - offsets[place] <= _MAX_STRETCHES * stretch]
    return sorted({*cuts, starts[-1]})


def _length(message: Message) -> int:
    alone = Chat([message])
    num_placeholders = sum(image.loaded.num_placeholders for image in alone.images() if image.loaded)
    return count_chars(alone) + _MESSAGE_CHARS + num_placeholders * _PLACEHOLDER_CHARS


def _kept(messages: list[Message], cut: int) -> list[Message]:
    """The system message stays, and so does the request that the first kept turn is working on."""
    if not cut:
        return messages
    kept = messages[:1] if messages[0].role in SYSTEM_ROLES else []
    if messages[cut].role != "user":
        earlier_requests = [message for message in messages[:cut] if message.role == "user"]
        kept += earlier_requests[-1:]
    return kept + messages[cut:]
