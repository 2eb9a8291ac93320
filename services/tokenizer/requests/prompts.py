"""From jobs to what workers are sent: check, template, tokenize, and build grammars.

All of it is written as steps (see steps.py). What is cheap to check comes first, totals are checked as they grow, and
what several jobs have in common is built once.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from kvrelay.services.tokenizer import limits
from kvrelay.services.tokenizer.auth import tenant_salt
from kvrelay.services.tokenizer.ignored import Ignored, Reason
from kvrelay.services.tokenizer.images.layout import ImageLayout, cut_before
from kvrelay.services.tokenizer.job import Chat, Image, Job
from kvrelay.services.tokenizer.requests import prompt_embeds
from kvrelay.services.tokenizer.requests.grammars import GrammarBuilder
from kvrelay.services.tokenizer.requests.model import ServedModel
from kvrelay.services.tokenizer.requests.sampling import INT32_MAX, check_options, options_size
from kvrelay.services.tokenizer.requests.token_filters import FilterBuilder
from kvrelay.services.tokenizer.requests.totals import Totals
from kvrelay.services.tokenizer.steps import INLINE_SIZE, Steps, run_steps
from kvrelay.services.tokenizer.text.chat_checks import chat_size, check_chat, count_chars
from kvrelay.services.tokenizer.text.formats.turn import Turn
from kvrelay.services.tokenizer.text.long_text import MAX_WINDOW_CHARS, NoSeam
from kvrelay.services.tokenizer.text.stop_strings import StopStrings
from kvrelay.services.tokenizer.text.vocabulary import MAX_CHARS_AT_ONCE
from kvrelay.shared.errors import RequestError, invalid
from kvrelay.shared.request import Prompt, PromptImage
from kvrelay.shared.token_filter import TokenFilter

_JOB_SIZE = 64
_IDS_PER_SIZE = 8
_PLAIN_TURN = Turn()


@dataclass(slots=True)
class Prepared:
    """A job, and all that its choices share."""

    job: Job
    prompt: Prompt
    stop: StopStrings
    turn: Turn
    grammar: str
    token_filter: TokenFilter | None = None


async def prepare(
    model: ServedModel, jobs: list[Job], tenant: str, max_len: int, ignored: Ignored | None = None
) -> list[Prepared]:
    """All the jobs, or an error. What they will be served without is added to `ignored`."""
    preparation = _Preparation(model, jobs, tenant, max_len, ignored or Ignored())
    await run_steps(preparation.check_jobs())
    await preparation.load_images()
    return await run_steps(preparation.steps())


async def tokenize(model: ServedModel, job: Job, tenant: str = "") -> list[int]:
    """The ids of a job's prompt, which may be empty, or longer than the context."""

    def steps() -> Steps[list[int]]:
        text, _ = yield from _text(model, job)
        if layout:
            text = yield from layout.expand(text)
        token_ids = yield from _encode(model, job, text, limits.MAX_TOKENIZE_TOKENS)
        if token_ids is None or len(token_ids) > limits.MAX_TOKENIZE_TOKENS:
            raise invalid(f"the text has more than the limit of {limits.MAX_TOKENIZE_TOKENS} tokens", _param(job))
        return token_ids

    model.resolve(job.model)
    layout = None
    if images := await run_steps(_images_of(job)):
        loader = model.images.loader_for(images)
        await loader.load(images, tenant)
        layout = ImageLayout(loader, images)
    return await run_steps(steps())


async def detokenize(model: ServedModel, name: str, token_ids: Sequence[int], param: str) -> str:
    def steps() -> Steps[str]:
        yield len(token_ids)
        checked = checked_ids(model, token_ids, param)
        spelled = model.vocabulary.token_bytes
        if sum(len(spelled[token_id]) for token_id in checked) > (limit := limits.MAX_DETOKENIZED_BYTES):
            raise invalid(f"the text of these tokens has more than the limit of {limit} bytes", param)
        return (yield from model.vocabulary.decode_in_steps(checked))

    model.resolve(name)
    limits.check_count(token_ids, limits.MAX_TOKENIZE_TOKENS, param)
    return await run_steps(steps())


@contextlib.contextmanager
def in_batch(place: int, count: int) -> Iterator[None]:
    """Makes the error of one job say which it is."""
    try:
        yield
    except RequestError as error:
        if count == 1:
            raise
        raise type(error)(error.code, f"item {place} of the batch: {error.message}", error.param) from None


class _Preparation:
    """Prepares the jobs of one request. Its steps run on any thread, one at a time."""

    def __init__(self, model: ServedModel, jobs: list[Job], tenant: str, max_len: int, ignored: Ignored) -> None:
        self._model = model
        self._jobs = jobs.copy()
        self._tenant = tenant
        self._max_len = max_len
        self._ignored = ignored
        self._totals = Totals(model.hidden_size)
        self._stops: dict[int, StopStrings] = {}  # The keys are the ids of the Options that have been checked.
        # These are keyed by a job's place in the batch.
        self._token_ids: dict[int, list[int]] = {}
        self._truncated: set[int] = set()
        self._turns: dict[int, Turn] = {}
        # Of these, only jobs with images have an entry.
        self._images: dict[int, list[Image]] = {}
        self._layouts: dict[int, ImageLayout] = {}
        self._located: dict[int, tuple[PromptImage, ...]] = {}
        self._given_rows: dict[int, prompt_embeds.Rows] = {}  # Only jobs with embeddings have an entry.

    async def load_images(self) -> None:
        """It runs on the event loop, between `check_jobs` and `steps`."""
        num_bytes = 0
        for place, images in self._images.items():
            with self._naming(place):
                loader = self._model.images.loader_for(images)
                num_bytes = await loader.load(images, self._tenant, num_bytes)
            self._layouts[place] = ImageLayout(loader, images)

    def steps(self) -> Steps[list[Prepared]]:
        yield from self._tokenize_jobs()
        model = self._model
        grammars = GrammarBuilder(model.vocabulary.added_ids, self._ignored)
        filters = FilterBuilder(model, self._totals)
        prepared = []
        for place, job in enumerate(self._jobs):
            yield _JOB_SIZE
            chat = job.source if isinstance(job.source, Chat) else None
            turn = self._turns.get(place, _PLAIN_TURN)
            with self._naming(place):
                grammar = yield from grammars.build(job.options.constraint, turn)
                token_filter = yield from filters.build(job.options, turn.thinking_markers)
                salt = tenant_salt(self._tenant, job.cache_salt)
                prompt = Prompt(self._token_ids[place], salt, model.resolve(job.model), self._located.get(place, ()))
            self._totals.add_grammar(job.options, grammar)
            stop = self._stops[id(job.options)]
            # The ids as they came need not be kept as well, and a text that was cut is no longer the prompt.
            if not chat and (place in self._truncated or not isinstance(job.source, str)):
                job = dataclasses.replace(job, source=prompt.token_ids)
            prepared.append(Prepared(job, prompt, stop, turn=turn, grammar=grammar, token_filter=token_filter))
        return prepared

    def check_jobs(self) -> Steps[None]:
        """Checks all that is known without reading a prompt."""
        for place, job in enumerate(self._jobs):
            options, is_new = job.options, id(job.options) not in self._stops
            yield _JOB_SIZE + (options_size(options) if is_new else 0)
            with self._naming(place):
                self._model.resolve(job.model)
                self._model.check_generates()
                if is_new:
                    check_options(options, self._model.vocab_size)
                    self._stops[id(options)] = StopStrings(options.stop)
                limits.check_range(job.priority, -INT32_MAX - 1, INT32_MAX, "priority")
                limits.check_count(job.cache_salt, limits.MAX_SALT_CHARS, "cache_salt", "characters")
                if job.truncate_prompt_tokens != -1:
                    limits.check_range(job.truncate_prompt_tokens, 1, INT32_MAX, "truncate_prompt_tokens")
                if job.embeddings is not None:
                    job = self._jobs[place] = yield from self._with_placeholders(place, job)
                if not job.source:
                    raise invalid("the prompt is empty", _param(job))
            self._totals.add_choices(options)
            if images := (yield from _images_of(job)):
                self._images[place] = images
            if not isinstance(job.source, str | Chat):
                self._count_prompt(place, len(job.source))

    def _with_placeholders(self, place: int, job: Job) -> Steps[Job]:
        """Reads a job's embeddings. Their tokens get the vocabulary's last id, which text is least likely to have."""
        assert job.embeddings is not None
        if job.options.prompt_logprobs is not None:
            raise invalid("prompt_embeds has no tokens to give the logprobs of", "prompt_logprobs")
        rows = yield from prompt_embeds.read_rows(job.embeddings, self._model.hidden_size)
        self._given_rows[place] = rows
        token_ids = [self._model.vocab_size - 1] * len(rows)
        return dataclasses.replace(job, source=token_ids, embeddings=None, param=prompt_embeds.PARAM)

    def _tokenize_jobs(self) -> Steps[None]:
        """Short texts are gathered into groups, which the tokenizer spreads over its threads."""
        group: dict[int, str] = {}
        group_chars = 0
        for place, job in enumerate(self._jobs):
            if not isinstance(job.source, str | Chat):
                yield from self._keep_ids(place, job.source)
                continue
            with self._naming(place):
                text, self._turns[place] = yield from _text(self._model, job)
                if layout := self._layouts.get(place):
                    text = yield from layout.expand(text)
            if isinstance(job.source, Chat) and self._model.template:
                for name in self._model.template.ignored_settings(job.source, self._turns[place]):
                    self._ignored.add(Reason.UNENFORCED, name)
            if len(text) > MAX_CHARS_AT_ONCE:
                yield from self._tokenize_long_text(place, text)
                continue
            if group_chars + len(text) > MAX_CHARS_AT_ONCE:
                yield from self._tokenize_group(group)
                group, group_chars = {}, 0
            group[place] = text
            group_chars += len(text)
        yield from self._tokenize_group(group)

    def _tokenize_long_text(self, place: int, text: str) -> Steps[None]:
        job = self._jobs[place]
        with self._naming(place):
            most = self._max_len if job.truncate_prompt_tokens is None else limits.MAX_TOKENIZE_TOKENS
            token_ids = yield from _encode(self._model, job, text, most)
            if token_ids is None:
                but = "the prompt has more"
                if most != self._max_len:
                    but += f" than the {most} that can be truncated"
                raise limits.ContextLengthError.of(self._max_len, but, _param(job))
        self._count_prompt(place, len(token_ids))
        yield from self._keep_ids(place, token_ids)

    def _tokenize_group(self, texts: dict[int, str]) -> Steps[None]:
        for special in (False, True):
            if places := [place for place in texts if _adds_special_tokens(self._jobs[place]) == special]:
                yield sum(len(texts[place]) for place in places)
                rows = self._model.vocabulary.encode([texts[place] for place in places], add_special_tokens=special)
                for place, token_ids in zip(places, rows, strict=True):
                    self._count_prompt(place, len(token_ids))
                    yield from self._keep_ids(place, token_ids)

    def _count_prompt(self, place: int, num_tokens: int) -> None:
        job = self._jobs[place]
        num_tokens = self._num_kept(job, num_tokens)
        with self._naming(place):
            if not num_tokens:
                raise invalid("the prompt is empty", _param(job))
            if num_tokens > self._max_len:
                but = f"the prompt has {num_tokens}"
                raise limits.ContextLengthError.of(self._max_len, but, _param(job), num_prompt_tokens=num_tokens)
        self._totals.add_prompt(job.options, num_tokens)

    def _keep_ids(self, place: int, token_ids: Sequence[int]) -> Steps[None]:
        yield len(token_ids) // _IDS_PER_SIZE
        start = len(token_ids) - self._num_kept(self._jobs[place], len(token_ids))
        if layout := self._layouts.get(place):
            with self._naming(place):
                start, self._located[place] = cut_before(layout.locate(token_ids), start)
                if start == len(token_ids):
                    raise invalid("truncate_prompt_tokens leaves only a part of an image", "truncate_prompt_tokens")
        elif place in self._given_rows:
            self._located[place] = yield from prompt_embeds.as_parts(self._given_rows.pop(place)[start:])
        if start:
            token_ids = token_ids[start:]
            self._truncated.add(place)
        with self._naming(place):
            self._token_ids[place] = checked_ids(self._model, token_ids, _param(self._jobs[place]))

    def _num_kept(self, job: Job, num_tokens: int) -> int:
        """How many of a prompt's last tokens `truncate_prompt_tokens` leaves."""
        most = job.truncate_prompt_tokens or num_tokens
        if most == -1:
            wanted = job.options.max_tokens
            most = self._max_len - ((job.options.default_max_tokens or 1) if wanted is None else wanted)
            if most < 1:  # No prompt fits beside this max_tokens, so that is what will be clamped or refused.
                most = self._max_len - 1
        return min(most, num_tokens)

    def _naming(self, place: int) -> contextlib.AbstractContextManager[None]:
        return in_batch(place, len(self._jobs))


def _images_of(job: Job) -> Steps[list[Image]]:
    if not isinstance(job.source, Chat):
        return []
    yield len(job.source.messages)
    return job.source.images()


def _text(model: ServedModel, job: Job) -> Steps[tuple[str, Turn]]:
    if isinstance(job.source, str):
        return job.source, _PLAIN_TURN
    if not (isinstance(job.source, Chat) and model.template):
        raise invalid("this model has no chat template; send a prompt, or serve it with --chat-template", "messages")
    yield INLINE_SIZE + 1  # Even measuring a conversation is work that grows with it.
    if (num_chars := count_chars(job.source)) > limits.MAX_CHAT_CHARS:
        but = f"the conversation has {num_chars} characters, and may have {limits.MAX_CHAT_CHARS}"
        raise limits.ContextLengthError.of(model.max_len, but, _param(job))
    yield chat_size(job.source, num_chars)
    num_json_values = check_chat(job.source)
    yield chat_size(job.source, num_chars, num_json_values)
    return model.template.prompt(job.source)


def _encode(model: ServedModel, job: Job, text: str, max_tokens: int) -> Steps[list[int] | None]:
    special = _adds_special_tokens(job)
    try:
        return (yield from model.vocabulary.encode_up_to(text, max_tokens, add_special_tokens=special))
    except NoSeam:
        message = f"the text has a run of over {MAX_WINDOW_CHARS} characters that cannot be tokenized in parts"
        raise invalid(message, _param(job)) from None


def checked_ids(model: ServedModel, token_ids: Sequence[int], param: str) -> list[int]:
    """All prompts share one int object for each id, so that a token takes 8 bytes and not 40."""
    return _id_objects(model.vocab_size)[limits.check_token_ids(token_ids, model.vocab_size, param)].tolist()


@functools.cache
def _id_objects(vocab_size: int) -> NDArray[np.object_]:
    return np.arange(vocab_size).astype(object)


def _adds_special_tokens(job: Job) -> bool:
    """A chat template writes its own, BOS included."""
    return job.add_special_tokens and not isinstance(job.source, Chat)


def _param(job: Job) -> str:
    return job.param or ("messages" if isinstance(job.source, Chat) else "prompt")
