"""Turns --input into jobs. A slip anywhere in the file is reported before any prompt is run."""

import difflib
import sys
from collections.abc import Sequence
from pathlib import Path

from kvrelay.client.generate.batch_job import BatchJob, batch_job
from kvrelay.client.generate.job import Job
from kvrelay.client.generate.prompt_file import Row, read_rows
from kvrelay.client.generate.prompt_job import KNOWN_FIELDS, PROMPT_FIELDS, PromptJob, prompt_job
from kvrelay.client.generate.settings import GenerateSettings
from kvrelay.shared.errors import StartupError

# These are OpenAI's names for our options, which spelling alone would not find.
_OPENAI_FIELDS = {"max_completion_tokens": "max_tokens", "response_format": "json_schema", "top_logprobs": "logprobs"}
_MAX_NAMES_SHOWN = 20


def read_jobs(settings: GenerateSettings, name: str) -> list[Job]:
    """`name` is a path, or `-` for standard input."""
    try:
        data = sys.stdin.buffer.read() if name == "-" else Path(name).read_bytes()
        jobs = [_job(row, settings) for row in read_rows(data, name, settings.input_format)]
        _check_custom_ids(jobs)
    except (OSError, ValueError) as error:
        raise StartupError(f"{name}: {getattr(error, 'strerror', error)}") from None
    if name != "-" and settings.output and Path(settings.output).exists() and Path(name).samefile(settings.output):
        raise StartupError("--output would overwrite --input")
    _name_unused_fields(jobs)
    return jobs


def _job(row: Row, settings: GenerateSettings) -> Job:
    has_prompt = any(row.fields.get(name) is not None for name in PROMPT_FIELDS)
    is_batch = not has_prompt and row.fields.get("body") is not None
    try:
        return batch_job(row, settings) if is_batch else prompt_job(row, settings)
    except (TypeError, ValueError, RecursionError) as error:
        raise ValueError(f"line {row.line}: {error}") from None


def _check_custom_ids(jobs: Sequence[Job]) -> None:
    """Readers of a batch's output look answers up by custom_id, so a repeated one would hide an answer."""
    lines: dict[str | int, int] = {}
    for job in jobs:
        if isinstance(job, BatchJob):
            if job.custom_id in lines:
                raise ValueError(f"line {job.line}: custom_id {job.custom_id!r} is also on line {lines[job.custom_id]}")
            lines[job.custom_id] = job.line


def _name_unused_fields(jobs: Sequence[Job]) -> None:
    """A misspelt option looks like any other column, so the user is shown them all."""
    columns = {name for job in jobs if isinstance(job, PromptJob) for name in job.columns}
    ignored = {name for job in jobs if isinstance(job, BatchJob) for name in job.ignored}
    for names, fate in ((columns, "copying these columns to the answers"), (ignored, "ignoring these fields of body")):
        if names:
            shown = ", ".join(_with_suggestion(name) for name in sorted(names)[:_MAX_NAMES_SHOWN])
            print(f"kvrelay generate: {fate}: {shown}", file=sys.stderr)


def _with_suggestion(name: str) -> str:
    close = difflib.get_close_matches(name.strip().lower(), KNOWN_FIELDS, n=1, cutoff=0.8)
    meant = _OPENAI_FIELDS.get(name) or next(iter(close), None)
    return f"{name!r} (did you mean {meant}?)" if meant else repr(name)
