"""How many of JSONSchemaBench's schemas are refused, and whether the grammars of the rest judge its instances rightly.

    python -m benchmarks.schemas PATH/TO/jsonschemabench/maskbench/data

Each schema takes the front door's path and is then compiled as a worker compiles it. No model is run.
"""

import argparse
import json
import random
import statistics
import time
from collections import Counter
from pathlib import Path
from typing import Any

from kvrelay.services.tokenizer.grammar.writer import GrammarWriter
from kvrelay.services.tokenizer.ignored import Ignored
from kvrelay.services.tokenizer.job import Constraint, ConstraintKind
from kvrelay.shared.errors import RequestError
from kvrelay.shared.grammar.matcher import Matcher, MatcherError, TwinTokenizer
from kvrelay.shared.models.source import resolve_model


def write_grammar(schema: Any, strict: bool, ignored: Ignored) -> str:
    writer = GrammarWriter({})
    start = writer.constraint(Constraint(ConstraintKind.JSON, schema, "schema", strict))
    steps = writer.finish(start, param="schema", ignored=ignored)
    try:
        while True:
            next(steps)
    except StopIteration as stop:
        return stop.value


def admits(at_start: Matcher, token_ids: list[int]) -> bool:
    matcher = at_start.copy()
    try:
        return matcher.try_consume(token_ids) and matcher.mask()[1]
    except MatcherError:
        return False


class Tally:
    """Runs schemas, prints each that goes wrong, and counts."""

    def __init__(self, tokenizer: TwinTokenizer, strict: bool) -> None:
        self.counts: Counter[str] = Counter()
        self.keywords: Counter[str] = Counter()
        self.writing_ms: list[float] = []
        self._tokenizer = tokenizer
        self._strict = strict

    def add(self, path: Path) -> None:
        case = json.loads(path.read_bytes())
        ignored, began = Ignored(), time.thread_time()
        try:
            grammar = write_grammar(case["schema"], self._strict, ignored)
            self.writing_ms.append(1000 * (time.thread_time() - began))
            at_start = Matcher.compile(self._tokenizer, grammar)
            at_start.mask()
        except (RequestError, MatcherError) as error:
            self.counts["schemas refused"] += 1
            print(f"{path.name}: refused: {error}")
            return
        self.keywords.update(ignored.names())
        self.counts["schemas served with a keyword reported" if ignored.names() else "schemas enforced whole"] += 1
        for place, test in enumerate(case.get("tests", ())):
            if not test["valid"] and ignored.names():
                continue
            kind = "valid" if test["valid"] else "invalid"
            is_admitted = admits(
                at_start, self._tokenizer.encode(json.dumps(test["data"], ensure_ascii=place % 2 == 0))
            )
            outcome = f"{kind} instances {'admitted' if is_admitted else 'rejected'}"
            self.counts[outcome] += 1
            if is_admitted != test["valid"]:
                print(f"{path.name}: {outcome}: number {place}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="a folder of JSON files, each with a `schema` and its `tests`")
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a folder or a hub id")
    parser.add_argument("--sample", type=int, default=1000, help="how many schemas to draw")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--strict", action="store_true")
    args = parser.parse_args()
    paths = sorted(args.folder.glob("*.json"))
    if not paths:
        parser.error(f"{args.folder} has no JSON files")
    sample = random.Random(args.seed).sample(paths, min(args.sample, len(paths)))
    tally = Tally(TwinTokenizer(resolve_model(args.tokenizer, None, weights=False)), args.strict)
    for path in sample:
        tally.add(path)
    print(f"\n{len(sample)} of {len(paths)} schemas")
    for outcome, count in sorted(tally.counts.items()):
        print(f"{count:6}  {outcome}")
    print("reported:", ", ".join(f"{name} {count}" for name, count in tally.keywords.most_common()) or "nothing")
    if times := tally.writing_ms:
        print(f"CPU time to write a grammar: median {statistics.median(times):.1f} ms, most {max(times):.0f} ms")


if __name__ == "__main__":
    main()
