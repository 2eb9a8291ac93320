"""Continues one prompt, streaming, or a file of them."""

import asyncio
import os
import sys

from kvrelay.client.generate.file_run import FileRun
from kvrelay.client.generate.input_jobs import read_jobs
from kvrelay.client.generate.settings import GenerateSettings
from kvrelay.client.printing import print_stream
from kvrelay.client.sync import Client
from kvrelay.shared.errors import RequestError, StartupError
from kvrelay.shared.runtime.text import decode_text


def main(settings: GenerateSettings) -> int:
    try:
        if settings.input:
            return _run_file(settings, settings.input)
        _stream_one(settings)
    except (RequestError, ValueError) as error:
        print(f"kvrelay generate: {error}", file=sys.stderr)
        return 1
    except BrokenPipeError:
        # The reader has gone, as after `| head`. Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    return 0


def _stream_one(settings: GenerateSettings) -> None:
    text = settings.prompt
    if text is None:
        if sys.stdin.isatty():
            raise StartupError("give a prompt, or a file of them with --input")
        text = decode_text(sys.stdin.buffer.read()).removesuffix("\n")
    with Client(**settings.connection()) as client:
        print_stream(client.stream(settings.prompt_for(text), **settings.options()))


def _run_file(settings: GenerateSettings, name: str) -> int:
    run = FileRun(settings, read_jobs(settings, name))
    try:
        return asyncio.run(run.run())
    except (RequestError, KeyboardInterrupt):
        if settings.output and run.num_written:
            print(f"kvrelay generate: {run.num_written} answers are saved; add --resume to go on", file=sys.stderr)
        raise
