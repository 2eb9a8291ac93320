"""Continues one prompt, streaming, or a file of them."""

import asyncio
import contextlib
import dataclasses
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import orjson
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from kvrelay.client.aio import AsyncClient
from kvrelay.client.generate.prompt_file import Entry, read_prompts
from kvrelay.client.generate.settings import GenerateSettings
from kvrelay.client.printing import print_stream
from kvrelay.client.records import Completion, Prompt
from kvrelay.client.sync import Client
from kvrelay.client.wire import generate_request
from kvrelay.shared.errors import Code, RequestError, StartupError
from kvrelay.shared.runtime.text import decode_text

_FATAL = (Code.UNAVAILABLE, Code.UNAUTHENTICATED, Code.PERMISSION_DENIED)  # the next prompt would fare no better
_RETRY_SECONDS = 0.5
_MAX_RETRIES = 600


def main(settings: GenerateSettings) -> int:
    try:
        if settings.input:
            return asyncio.run(_run_file(settings, _read_entries(settings, settings.input)))
        if settings.prompt is None and sys.stdin.isatty():
            raise StartupError("give a prompt, or a file of them with --input")
        text = decode_text(sys.stdin.buffer.read()).removesuffix("\n") if settings.prompt is None else settings.prompt
        prompt, options = _request(settings, Entry(1, text))
        with Client(**settings.connection()) as client:
            print_stream(client.stream(prompt, **options))
    except (RequestError, ValueError) as error:
        print(f"kvrelay generate: {error}", file=sys.stderr)
        return 1
    except BrokenPipeError:  # as after `| head`; Python would complain again when it flushes at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    return 0


def _request(settings: GenerateSettings, entry: Entry) -> tuple[Prompt, Any]:
    prompt = entry.prompt
    if isinstance(prompt, str) and (settings.chat or settings.system):
        prompt = [*settings.opening(), {"role": "user", "content": prompt}]
    return prompt, settings.options() | {"stop": settings.stop, "ignore_eos": settings.ignore_eos} | entry.options


def _read_entries(settings: GenerateSettings, name: str) -> list[Entry]:
    """A slip anywhere in the file is reported before any prompt is run."""
    try:
        data = sys.stdin.buffer.read() if name == "-" else Path(name).read_bytes()
        entries = read_prompts(data, name, settings.input_format)
    except (OSError, ValueError) as error:
        raise StartupError(f"{name}: {getattr(error, 'strerror', error)}") from None
    for entry in entries:
        try:
            generate_request(*_request(settings, entry))
        except (TypeError, ValueError) as error:
            raise StartupError(f"{name}: line {entry.line}: {error}") from None
    if name != "-" and settings.output and Path(settings.output).exists() and Path(name).samefile(settings.output):
        raise StartupError("--output would overwrite --input")
    return entries


async def _run_file(settings: GenerateSettings, entries: list[Entry]) -> int:
    """Writes the answers in the file's order, each as soon as those before it are written."""
    console = Console(stderr=True)
    shares_terminal = not settings.output and sys.stdout.isatty()
    progress = Progress(
        *Progress.get_default_columns(), MofNCompleteColumn(), console=console, redirect_stdout=shares_terminal
    )
    bar = progress.add_task("generating", total=len(entries))
    pending = enumerate(entries)
    finished: dict[int, dict[str, Any]] = {}
    errors: list[str] = []
    num_written = 0

    async def work(client: AsyncClient, output: BinaryIO) -> None:
        nonlocal num_written
        for place, entry in pending:
            finished[place] = await _answer(client, settings, entry)
            if error := finished[place].get("error"):
                errors.append(error)
            progress.advance(bar)
            while num_written in finished:
                line = orjson.dumps(finished.pop(num_written), default=lambda token: token.decode(errors="replace"))
                if shares_terminal:
                    print(line.decode())  # through rich, which keeps the bar below it
                else:
                    output.write(line + b"\n")
                    output.flush()
                num_written += 1

    async with AsyncClient(**settings.connection()) as client:
        await client.model_info()  # so that an absent server does not cost an earlier run's output
        with _open_output(settings.output) as output, progress:
            await asyncio.gather(*(work(client, output) for _ in range(min(settings.concurrency, len(entries)))))
    if errors:
        print(f"kvrelay generate: {len(errors)} of {len(entries)} prompts failed, as at {errors[0]}", file=sys.stderr)
    return 1 if errors else 0


async def _answer(client: AsyncClient, settings: GenerateSettings, entry: Entry) -> dict[str, Any]:
    head = {} if entry.id is None else {"id": entry.id}
    if isinstance(entry.prompt, str):
        head["prompt"] = entry.prompt
    prompt, options = _request(settings, entry)
    try:
        answer = dataclasses.asdict(await _generate(client, prompt, options))
    except RequestError as error:
        if error.code in _FATAL:
            raise
        return head | {"error": f"line {entry.line}: {error}"}
    extras = ("reasoning_content", "tool_calls", "logprobs", "prompt_logprobs")
    counts = {name: answer["usage"][name] for name in ("prompt_tokens", "completion_tokens")}
    body = {"text": answer["text"], "finish_reason": answer["finish_reason"]}
    return head | body | counts | {name: answer[name] for name in extras if answer[name]}


async def _generate(client: AsyncClient, prompt: Prompt, options: Any) -> Completion:
    """Waits while the server is full, or the rest of the file would fail in a moment."""
    for _ in range(_MAX_RETRIES):
        try:
            return await client.generate(prompt, **options)
        except RequestError as error:
            # gRPC gives the same code to a message that is too large.
            if error.code is not Code.RESOURCE_EXHAUSTED or "larger than max" in error.message:
                raise
        await asyncio.sleep(_RETRY_SECONDS)
    return await client.generate(prompt, **options)


@contextlib.contextmanager
def _open_output(path: str | None) -> Iterator[BinaryIO]:
    if not path:
        yield sys.stdout.buffer
        return
    try:
        with open(path, "wb") as file:
            yield file
    except OSError as error:
        raise StartupError(f"{path}: {error.strerror}") from None
