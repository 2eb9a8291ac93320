"""A GrammarCompiler with real matcher processes, for tests with and without an event loop."""

import asyncio
import contextlib

from kvrelay.services.decode.grammar_compiler import GrammarCompiler
from kvrelay.shared.grammar.fork_server import ForkServer


class BlockingCompiler:
    def __init__(self, folder, vocab_size):
        self._vocab_size = vocab_size
        self._cleanup = contextlib.ExitStack()
        fork_server = self._cleanup.enter_context(contextlib.closing(ForkServer(str(folder), None)))
        self._runner = self._cleanup.enter_context(asyncio.Runner(loop_factory=asyncio.new_event_loop))
        self._compiler = GrammarCompiler(fork_server, num_cores=2)

    def open(self, request):
        return self._runner.run(self._compiler.open(request, self._vocab_size))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._cleanup.close()
