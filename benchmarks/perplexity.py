"""The real small model's perplexity with ordinary and with fp8 pages, through the front door.

python -m benchmarks.perplexity [TEXT_FILE]
"""

import argparse
import math
import statistics
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

from benchmarks.server import serve
from kvrelay import Client

WINDOW = 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", nargs="?", type=Path, help="by default, the start of Python's `help('SPECIALMETHODS')`")
    path = parser.parse_args().text
    text = path.read_text(encoding="utf-8-sig") if path else topics["specialnames"][:40_000]
    for kv_dtype in ("auto", "fp8"):
        flags = ["--prefill-workers", "0", "--kv-cache-dtype", kv_dtype]
        with (
            tempfile.TemporaryDirectory() as folder,
            serve(flags, Path(folder) / "log", 600) as server,
            Client(server.settings.address) as client,
        ):
            ids = client.tokenize(text)
            windows = [ids[start : start + WINDOW] for start in range(0, len(ids), WINDOW)]
            answers = client.generate_batch(windows, max_tokens=0, prompt_logprobs=0)
        logprobs = [score.logprob for answer in answers for score in answer.prompt_logprobs]
        print(f"--kv-cache-dtype {kv_dtype}: {math.exp(-statistics.mean(logprobs)):.3f} over {len(logprobs)} tokens")


if __name__ == "__main__":
    main()
