"""Runs the jobs of a file, some at a time, and writes their answers in the file's order."""

import asyncio
import contextlib
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import BinaryIO

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from kvrelay.client.aio import AsyncClient
from kvrelay.client.generate.answer_file import answer_keys, earlier_answers, encode, open_answers
from kvrelay.client.generate.job import Job, Json, TokenCounts
from kvrelay.client.generate.settings import GenerateSettings
from kvrelay.client.printing import harmless
from kvrelay.shared.errors import Code, RequestError

# After one of these, the next prompt would fare no better.
_FATAL = (Code.UNAVAILABLE, Code.UNAUTHENTICATED, Code.PERMISSION_DENIED)
_RETRY_SECONDS = 0.5
_MAX_WAIT_SECONDS = 300.0


class FileRun:
    """One pass over the jobs. It owns the output and the totals, and all of it runs on one event loop."""

    def __init__(self, settings: GenerateSettings, jobs: Sequence[Job]) -> None:
        self._settings = settings
        self._jobs = jobs
        self._keys = answer_keys(jobs)
        self._shares_terminal = not settings.output and sys.stdout.isatty()
        self._output: BinaryIO = sys.stdout.buffer
        # Answers that are done before their turn wait here, by the index of their job.
        self._held: dict[int, Json] = {}
        self._errors: list[str] = []
        self._counts = TokenCounts()
        self.num_written = 0

    async def run(self) -> int:
        """Returns the exit status. Raises RequestError if the server goes away."""
        async with AsyncClient(**self._settings.connection()) as client:
            await client.model_info()  # An absent server must not cost an earlier run's output.
            with contextlib.ExitStack() as stack:
                if self._settings.output:
                    path = Path(self._settings.output)
                    self._output = stack.enter_context(open_answers(path))
                    if path.is_file():
                        self._output.truncate(self._resume(path) if self._settings.resume else 0)
                await self._answer_the_rest(client)
        self._report()
        return 1 if self._errors else 0

    def _resume(self, path: Path) -> int:
        """Counts the answers that are there already, and returns how many bytes they take."""
        kept_bytes = 0
        for record, num_bytes in earlier_answers(path, self._jobs, self._keys):
            self._count(record)
            kept_bytes += num_bytes
        if self.num_written:
            print(f"kvrelay generate: resuming after {self.num_written} of {len(self._jobs)} prompts", file=sys.stderr)
        return kept_bytes

    async def _answer_the_rest(self, client: AsyncClient) -> None:
        columns = (*Progress.get_default_columns(), MofNCompleteColumn())
        progress = Progress(*columns, console=Console(stderr=True), redirect_stdout=self._shares_terminal)
        bar = progress.add_task("generating", total=len(self._jobs), completed=self.num_written)
        pending = iter(range(self.num_written, len(self._jobs)))

        async def work() -> None:
            for index in pending:
                self._held[index] = await self._answer(client, self._jobs[index], self._keys[index])
                progress.advance(bar)
                while self.num_written in self._held:
                    self._write(self._held.pop(self.num_written))

        with progress:
            tasks = [asyncio.create_task(work()) for _ in range(self._settings.concurrency)]
            try:
                await asyncio.gather(*tasks)
            finally:
                for task in tasks:
                    task.cancel()

    async def _answer(self, client: AsyncClient, job: Job, key: str) -> Json:
        """Waits while the server is full, or the rest of the file would fail in a moment."""
        waited = 0.0
        while True:
            try:
                record, counts = await job.answer(client, key)
            except RequestError as error:
                if error.code in _FATAL:
                    raise
                if not _is_busy(error) or waited >= _MAX_WAIT_SECONDS:
                    return job.failure(error, key)
                delay = min(error.retry_after or _RETRY_SECONDS, _MAX_WAIT_SECONDS)
                await asyncio.sleep(delay)
                waited += delay
            else:
                self._counts += counts
                return record

    def _write(self, record: Json) -> None:
        if self._shares_terminal:
            print(encode(record).decode(), end="")  # This goes through rich, which keeps its bar below the line.
        else:
            self._output.write(encode(record))
            self._output.flush()
        self._count(record)

    def _count(self, record: Json) -> None:
        if error := record.get("error"):
            line = self._jobs[self.num_written].line
            self._errors.append(error if isinstance(error, str) else f"line {line}: {error['message']}")
        self.num_written += 1

    def _report(self) -> None:
        counts = self._counts
        if counts.prompt:
            cached = f"{counts.cached:,} cached, {counts.cached / counts.prompt:.0%}"
            tokens = f"{counts.prompt:,} prompt tokens ({cached}) and {counts.completion:,} output tokens"
            print(f"kvrelay generate: {tokens}", file=sys.stderr)
        if self._errors:
            failed = f"{len(self._errors)} of {len(self._jobs)} prompts failed"
            print(f"kvrelay generate: {failed}, as at {harmless(self._errors[0])}", file=sys.stderr)


def _is_busy(error: RequestError) -> bool:
    """gRPC itself gives the same code to a message that is too large, and marks that only in its wording."""
    return error.code is Code.RESOURCE_EXHAUSTED and "larger than max" not in error.message
