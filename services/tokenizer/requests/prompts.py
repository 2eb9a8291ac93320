"""From jobs to what workers are sent: check, template, tokenize, and build grammars."""

import asyncio
from dataclasses import dataclass

from kvrelay.services.tokenizer import limits
from kvrelay.services.tokenizer.auth import tenant_salt
from kvrelay.services.tokenizer.job import Chat, Job
from kvrelay.services.tokenizer.requests.grammars import build_grammar
from kvrelay.services.tokenizer.requests.model import ServedModel
from kvrelay.services.tokenizer.requests.sampling import INT32_MAX, check_options
from kvrelay.services.tokenizer.text.formats.reasoning import THINK_CLOSE, Thinking, thinking_after
from kvrelay.services.tokenizer.text.formats.tool_calls import HERMES
from kvrelay.shared.errors import RequestError, invalid
from kvrelay.shared.request import Prompt

_INLINE_ITEMS = 16384  # token ids that are checked sooner than a thread would start; a character counts as 16


@dataclass(slots=True)
class Prepared:
    job: Job
    prompt: Prompt
    thinking: Thinking = Thinking.OFF
    grammar: str = ""


async def prepare(model: ServedModel, jobs: list[Job], tenant: str, max_len: int) -> list[Prepared]:
    """All the jobs, or an error. Anything slow happens on a thread, so that running streams keep their pace."""
    if sum(map(_cost, jobs)) <= _INLINE_ITEMS:
        return _prepare(model, jobs, tenant, max_len)
    return await asyncio.to_thread(_prepare, model, jobs, tenant, max_len)


async def tokenize(model: ServedModel, job: Job) -> list[int]:
    """The ids of a job's prompt, which may be empty, or longer than the context."""

    def work() -> list[int]:
        text = _text(model, job, limits.MAX_TOKENIZE_TOKENS)
        return model.vocabulary.encode([text], add_special_tokens=_adds_special_tokens(job))[0]

    model.resolve(job.model)
    return await asyncio.to_thread(work)


async def detokenize(model: ServedModel, name: str, token_ids: list[int], param: str) -> str:
    model.resolve(name)
    limits.check_count(token_ids, limits.MAX_TOKENIZE_TOKENS, param)
    limits.check_token_ids(token_ids, model.vocab_size, param)
    return await asyncio.to_thread(model.vocabulary.decode, token_ids)


def in_batch(error: RequestError, place: int, count: int) -> RequestError:
    """The error of one job, saying which."""
    return error if count == 1 else RequestError(error.code, f"item {place} of the batch: {error.message}", error.param)


def _cost(job: Job) -> int:
    if isinstance(job.source, Chat) or job.options.constraint:
        return _INLINE_ITEMS + 1
    return 64 + len(job.source) * (16 if isinstance(job.source, str) else 1)


def _prepare(model: ServedModel, jobs: list[Job], tenant: str, max_len: int) -> list[Prepared]:
    texts: dict[int, str] = {}
    prepared: list[Prepared] = []
    place = 0
    try:
        for place, job in enumerate(jobs):
            _check(model, job)
            if not isinstance(job.source, list):
                texts[place] = _text(model, job, max_len)
        token_ids = _encode_together(model, jobs, texts)
        for place, job in enumerate(jobs):
            ids = job.source if isinstance(job.source, list) else token_ids[place]
            _check_prompt(model, job, ids, max_len)
            item = Prepared(job, Prompt(ids, tenant_salt(tenant, job.cache_salt), model.resolve(job.model)))
            chat = job.source if isinstance(job.source, Chat) else None
            if chat and _may_think(model):
                item.thinking = thinking_after(texts[place])
            if not chat and prepared and prepared[-1].job.options is job.options:  # an HTTP batch shares its options
                item.grammar = prepared[-1].grammar
            else:
                form = model.template.tool_format if model.template else HERMES
                markers = model.vocabulary.added_ids
                item.grammar = build_grammar(job.options.constraint, chat, form, item.thinking, markers)
            prepared.append(item)
    except RequestError as error:
        raise in_batch(error, place, len(jobs)) from None
    _check_totals(prepared)
    return prepared


def _check(model: ServedModel, job: Job) -> None:
    model.resolve(job.model)
    check_options(job.options, model.vocab_size)
    limits.check_range(job.priority, -INT32_MAX - 1, INT32_MAX, "priority")
    limits.check_count(job.cache_salt, limits.MAX_SALT_CHARS, "cache_salt", "characters")


def _text(model: ServedModel, job: Job, max_len: int) -> str:
    if isinstance(job.source, str):
        text = job.source
    elif isinstance(job.source, Chat) and model.template:
        text = model.template.render(job.source)
    else:
        raise invalid("this model has no chat template; send a prompt, or serve it with --chat-template", "messages")
    if model.vocabulary.surely_exceeds(text, max_len):
        raise invalid(f"the maximum context length is {max_len} tokens, but the prompt has far more", _param(job))
    return text


def _encode_together(model: ServedModel, jobs: list[Job], texts: dict[int, str]) -> dict[int, list[int]]:
    token_ids: dict[int, list[int]] = {}
    for special in (False, True):
        if places := [place for place in texts if _adds_special_tokens(jobs[place]) == special]:
            rows = model.vocabulary.encode([texts[place] for place in places], add_special_tokens=special)
            token_ids.update(zip(places, rows, strict=True))
    return token_ids


def _check_prompt(model: ServedModel, job: Job, token_ids: list[int], max_len: int) -> None:
    if not token_ids or job.source == "":
        raise invalid("the prompt is empty", _param(job))
    if len(token_ids) > max_len:
        message = f"the maximum context length is {max_len} tokens, but the prompt has {len(token_ids)}"
        raise invalid(message, _param(job))
    limits.check_token_ids(token_ids, model.vocab_size, _param(job))


def _check_totals(prepared: list[Prepared]) -> None:
    sequences = tokens = scores = grammars = 0
    for item in prepared:
        options, length = item.job.options, len(item.prompt.token_ids)
        sequences += options.n
        tokens += options.n * length
        grammars += options.n * len(item.grammar)
        scores += 0 if options.prompt_logprobs is None else options.n * length * (1 + options.prompt_logprobs)
    for total, limit, what, param in (
        (sequences, limits.MAX_SEQUENCES, "sequences (prompts times n)", "n"),
        (tokens, limits.MAX_BATCH_TOKENS, "prompt tokens over all its choices", "prompt"),
        (scores, limits.MAX_PROMPT_LOGPROBS, "prompt logprobs, the top ones included", "logprobs"),
        (grammars, limits.MAX_BATCH_GRAMMAR_BYTES, "bytes of grammar over all its choices", "n"),
    ):
        if total > limit:
            raise invalid(f"the request has {total} {what}; the limit is {limit}", param)


def _may_think(model: ServedModel) -> bool:
    return THINK_CLOSE in model.vocabulary.added_ids or bool(model.template and model.template.mentions_thinking)


def _adds_special_tokens(job: Job) -> bool:
    """A chat template writes its own, BOS included."""
    return job.add_special_tokens and not isinstance(job.source, Chat)


def _param(job: Job) -> str:
    return job.param or ("messages" if isinstance(job.source, Chat) else "prompt")
