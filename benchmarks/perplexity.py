"""The real small model's perplexity in floats, with fp8 pages, and with quantized weights.

python -m benchmarks.perplexity [TEXT_FILE] [--only ROW ...]
"""

import argparse
import json
import math
import shutil
import statistics
import tempfile
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics
from unittest import mock

import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer

from benchmarks.server import serve
from kvrelay import Client
from kvrelay.shared.engine.execution.forward import Forward
from kvrelay.shared.engine.execution.pool import Pool
from kvrelay.shared.engine.scheduling.plan import StepPlan
from kvrelay.shared.kernels.reference import kernels as reference_kernels
from kvrelay.shared.models.config import load_config
from kvrelay.shared.models.decoder import load_decoder
from kvrelay.shared.models.quantization.formats import LoadQuantization
from kvrelay.shared.models.settings import ModelSettings
from kvrelay.shared.models.source import resolve_model
from kvrelay.shared.models.weights.int4_reader import quantize_int4

WINDOW, PAGE_SIZE = 1024, 64
Windows = list[list[int]]


def served(model: Path, windows: Windows, *flags: str) -> list[float]:
    """The logprob of every token but each window's first, through the front door."""
    with (
        tempfile.TemporaryDirectory() as folder,
        serve(["--model", str(model), "--prefill-workers", "0", *flags], Path(folder) / "log", 600) as server,
        Client(server.settings.address) as client,
    ):
        answers = client.generate_batch(windows, max_tokens=0, prompt_logprobs=0)
    return [score.logprob for answer in answers for score in answer.prompt_logprobs]


def served_in_int4(model: Path, windows: Windows, group_size: int) -> list[float]:
    """Rounds to the nearest code, without the calibration that published checkpoints have had."""

    def words(codes: torch.Tensor) -> torch.Tensor:
        return (codes[:, 0::2] | codes[:, 1::2] << 4).contiguous().view(torch.int32)

    tensors = load_file(model / "model.safetensors")
    for module in [name.removesuffix(".weight") for name in tensors if name.endswith("_proj.weight")]:
        codes, scales, zeros = quantize_int4(tensors.pop(f"{module}.weight"), group_size, symmetric=False)
        packed = {"qweight": words(codes).T, "qzeros": words(zeros.T), "scales": scales.half().T}
        tensors |= {f"{module}.{name}": tensor.contiguous() for name, tensor in packed.items()}
    description = {"bits": 4, "group_size": group_size, "sym": False, "checkpoint_format": "gptq_v2"}
    with tempfile.TemporaryDirectory() as folder:
        shutil.copytree(model, folder, dirs_exist_ok=True, ignore=shutil.ignore_patterns("*.safetensors"))
        save_file(tensors, Path(folder) / "model.safetensors")
        (Path(folder) / "quantize_config.json").write_text(json.dumps(description))
        return served(Path(folder), windows)


def as_on_fp8_units(model: Path, windows: Windows) -> list[float]:
    """`--quantization fp8` with the activations rounded too. A worker on the CPU does not, so this runs the decoder."""
    config, cpu = load_config(model, LoadQuantization.FP8), torch.device("cpu")
    with mock.patch.object(reference_kernels, "has_fp8_units", return_value=True):
        decoder = load_decoder(model, config, device=cpu, dtype=torch.float32)
    num_pages, layout = WINDOW // PAGE_SIZE, config.cache_layout("float32", PAGE_SIZE)
    pool = Pool(layout, decoder.mesh, cpu, num_slabs=num_pages, max_rows=1, max_tokens=WINDOW)
    forward, logprobs = Forward(decoder, pool, WINDOW), []
    for window in windows:
        plan = StepPlan()
        plan.add_span(0, 0, window, len(window))
        for page in range(num_pages):
            plan.map_page(0, 0, page, page)
        logprobs += decoder.logits(forward.run(plan)).log_softmax(-1)[range(len(window) - 1), window[1:]].tolist()
    return logprobs


ROWS: dict[str, Callable[[Path, Windows], list[float]]] = {
    "floats": served,
    "fp8-pages": lambda model, windows: served(model, windows, "--kv-cache-dtype", "fp8"),
    "fp8-weights": lambda model, windows: served(model, windows, "--quantization", "fp8"),
    "fp8-weights-and-activations": as_on_fp8_units,
    "int4-groups-of-32": lambda model, windows: served_in_int4(model, windows, 32),
    "int4-groups-of-128": lambda model, windows: served_in_int4(model, windows, 128),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", nargs="?", type=Path, help="by default, the start of Python's `help('SPECIALMETHODS')`")
    parser.add_argument("--only", nargs="+", choices=ROWS, default=list(ROWS))
    options = parser.parse_args()
    text = options.text.read_text(encoding="utf-8-sig") if options.text else topics["specialnames"][:40_000]
    model = resolve_model(ModelSettings.model, None, weights=True)
    ids = Tokenizer.from_file(str(model / "tokenizer.json")).encode(text).ids
    windows = [ids[start : start + WINDOW] for start in range(0, len(ids), WINDOW)]
    for name in options.only:
        logprobs = ROWS[name](model, windows)
        print(f"{name}: {math.exp(-statistics.mean(logprobs)):.3f} over {len(logprobs)} tokens", flush=True)


if __name__ == "__main__":
    main()
