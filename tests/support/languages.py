"""Grammars as the front door writes them and a worker compiles them, all in this process."""

import functools
import shutil
import tempfile
from pathlib import Path

from tokenizers import Tokenizer

from kvrelay.services.tokenizer.grammar.writer import GrammarWriter
from kvrelay.services.tokenizer.ignored import Ignored
from kvrelay.services.tokenizer.job import Constraint, ConstraintKind
from kvrelay.shared.grammar.matcher import Matcher, TwinTokenizer
from kvrelay.shared.grammar.protocol import has_token
from tests.support.door_steps import finish
from tests.support.models import tiny_model

ADDED_TOKENS = ["<think>", "</think>", "<table>"]


@functools.cache
def tokenizers():
    """The tiny model's tokenizer with some added tokens, as the front door and as a worker holds it."""
    tokenizer = Tokenizer.from_file(str(tiny_model() / "tokenizer.json"))
    tokenizer.add_tokens(ADDED_TOKENS)
    return tokenizer, as_a_worker_holds(tokenizer)


def as_a_worker_holds(tokenizer):
    with tempfile.TemporaryDirectory() as folder:
        shutil.copy(tiny_model() / "tokenizer_config.json", folder)
        tokenizer.save(f"{folder}/tokenizer.json")
        return TwinTokenizer(Path(folder))


def new_writer():
    added = tokenizers()[0].get_added_tokens_decoder()
    return GrammarWriter({token.content: token_id for token_id, token in added.items()})


class Language:
    """`text in language` follows the masks, token by token."""

    def __init__(self, writer, start, prefix=""):
        ignored = Ignored()
        self.grammar = finish(writer.finish(start, param="field", ignored=ignored, prefix=prefix))
        self.unenforced = {name.removeprefix("field:") for name in ignored.names()}
        self._tokenizer, self._compiled = tokenizers()
        self._at_start = Matcher.compile(self._compiled, self.grammar)

    @classmethod
    def of(cls, value, kind="json", *, strict=False, prefix=""):
        writer = new_writer()
        return cls(writer, writer.constraint(Constraint(ConstraintKind(kind), value, "field", strict)), prefix)

    def __contains__(self, text):
        matcher = self._at_start.copy()
        for token_id in self._tokenizer.encode(text, add_special_tokens=False).ids:
            if not has_token(matcher.mask()[0], token_id):
                return False
            matcher.consume([token_id])
        return matcher.mask()[1]

    def walk(self, rng, max_tokens=200):
        """A random text, or None if it grew too long. It raises MatcherError in a dead end."""
        matcher, token_ids = self._at_start.copy(), []
        closers = [self._tokenizer.token_to_id(char) for char in '"]},']
        while len(token_ids) < max_tokens:
            bits, is_complete = matcher.mask()
            allowed = [each for each in range(self._compiled.size) if has_token(bits, each)]
            allowed = [each for each in allowed if each not in self._compiled.eos_ids]
            if is_complete and (not allowed or rng.random() < 0.5):
                return self._tokenizer.decode(token_ids, skip_special_tokens=False)
            ending = [each for each in closers if each in allowed]
            token_ids.append(rng.choice(ending if ending and rng.random() < 0.4 else allowed))
            matcher.consume(token_ids[-1:])
        return None
