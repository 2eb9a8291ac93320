"""Times single steps of the model on a GPU, logits included, with random weights and no scheduler.

python -m benchmarks.step benchmarks/shapes/llama-3.1-8b [--profile] [--only decode-1 prefill-8192]
"""

import argparse
import collections
import itertools
import random
import statistics
import time
from pathlib import Path
from typing import NamedTuple

import torch

from kvrelay.shared.engine.execution.forward import Forward, working_bytes
from kvrelay.shared.engine.execution.pool import Pool
from kvrelay.shared.engine.scheduling.plan import StepPlan
from kvrelay.shared.kernels.choice import kernels_for
from kvrelay.shared.models.architecture import ModelConfig
from kvrelay.shared.models.config import load_config
from kvrelay.shared.models.decoder import load_decoder
from kvrelay.shared.models.mesh import Mesh
from kvrelay.shared.models.quantization.formats import LoadQuantization

PAGE_SIZE, MAX_ROWS, MAX_STREAMS, MAX_BATCH_TOKENS, POOL_PAGES = 64, 512, 256, 8192, 5000


class Span(NamedTuple):
    start: int
    tokens: int
    outputs: int = 1
    shared: int = 0  # Its first so many tokens are in the pages of its group, whose members follow one another.
    group: int = 0


Step = list[Span]


def decodes(batch: int, shortest: int = 100, longest: int = 1600) -> Step:
    rng = random.Random(0)
    return [Span(rng.randint(shortest, longest), 1) for _ in range(batch)]


def sharing(groups: int, members: int, shared: int, own: int, tokens: int = 1) -> Step:
    return [Span(shared + own, tokens, 1, shared, group) for group in range(groups) for _ in range(members)]


SCENARIOS: dict[str, list[Step]] = {
    "decode-1": [decodes(1, 384, 384)],
    **{f"decode-{batch}": [decodes(batch)] for batch in (8, 32, 64, 96, 128, 160, 192, 256)},
    "decode-1-at-32k": [decodes(1, 32000, 32000)],
    "decode-8-at-8k": [decodes(8, 8256, 8256)],
    "decode-256-sharing-8k": [sharing(1, 256, 8192, 320)],
    "decode-16-at-13k-sharing-4k": [sharing(1, 16, 4096, 9500)],
    "decode-8-sharing-2k": [sharing(1, 8, 2048, 128)],
    "decode-64x4-sharing-1k": [sharing(64, 4, 1024, 128)],
    "drafts-4-at-2k": [[Span(2048, 5, 5)]],
    "decode-8+span-64-at-8k": [[*decodes(8, 8256, 8256), Span(8192, 64)]],
    "decode-200+spans-2048": [[*decodes(200), Span(0, 1024), Span(0, 1024)]],
    "prefill-128": [[Span(0, 128)]],
    "prefill-16x512": [[Span(0, 512)] * 16],
    "prefill-8192": [[Span(0, 8192)]],
    "prefill-4x2048": [[Span(start, 2048, int(start == 6144))] for start in range(0, 8192, 2048)],
    "prefill-32x256-at-8k": [sharing(1, 32, 8192, 0, tokens=256)],
    "prefill-640-at-13k": [[Span(13056, 640)]],
}


class Bench:
    """Owns a model with random weights and a pool of random KV."""

    def __init__(
        self, shape: Path, config: ModelConfig, kv_dtype: str = "bfloat16", deterministic: bool = False
    ) -> None:
        self.config, device = config, torch.device("cuda")
        kernels = kernels_for(device, deterministic=deterministic)
        self.decoder = load_decoder(shape, config, device=device, dtype=torch.bfloat16, dummy=True, kernels=kernels)
        layout = config.cache_layout(kv_dtype, PAGE_SIZE)
        wanted = POOL_PAGES * layout.num_tables + MAX_STREAMS * layout.state_slabs
        num_slabs = min(wanted, torch.cuda.mem_get_info()[0] * 3 // 4 // layout.slab_bytes)
        self.pool = Pool(layout, Mesh(), device, num_slabs=num_slabs, max_rows=MAX_ROWS, max_tokens=config.max_position)
        self.pool.slabs[:] = torch.randn(self.pool.slabs.shape[1], device=device).to(self.pool.dtype)

    def start(self) -> None:
        self.forward = Forward(self.decoder, self.pool, MAX_BATCH_TOKENS)
        self.forward.warm_up()

    def plan(self, step: Step, *, names_groups: bool = True) -> StepPlan:
        """Also gives the step's sequences their pages and states, scattered over the pool."""
        rng, layout = random.Random(0), self.pool.layout
        plan, mapping = StepPlan(), StepPlan()
        shuffled = rng.sample(range(len(self.pool.slabs)), len(self.pool.slabs))
        mapping.new_states = shuffled[: len(step) * layout.state_slabs]
        if layout.state_slabs:
            plan.state_sources = plan.state_targets = mapping.new_states[:: layout.state_slabs]
        slabs = itertools.cycle(shuffled[len(mapping.new_states) :])
        shared_slabs: dict[tuple[int, int, int], int] = collections.defaultdict(lambda: next(slabs))
        for row, span in enumerate(step):
            plan.add_span(row, span.start, rng.choices(range(self.config.vocab_size), k=span.tokens), span.outputs)
            pages = range(layout.pages_for(span.start + span.tokens))
            for table, page in itertools.product(range(layout.num_tables), pages):
                is_shared = page < span.shared // PAGE_SIZE
                mapping.map_page(table, row, page, shared_slabs[span.group, table, page] if is_shared else next(slabs))
        plan.num_decodes = plan.counts.count(1)
        if names_groups:
            for span, count in collections.Counter(span for span in step if span.shared and span.tokens == 1).items():
                plan.prefix_groups += step.index(span), count, span.shared
        self.forward.run(mapping)
        return plan

    def run(self, plans: list[StepPlan]) -> float:
        """Returns the host's seconds in `Forward.run`."""
        host = 0.0
        for plan in plans:
            began = time.perf_counter()
            hidden = self.forward.run(plan)
            host += time.perf_counter() - began
            self.decoder.logits(hidden)
        return host

    def time(self, plans: list[StepPlan], repeats: int = 7) -> tuple[float, float]:
        """Median milliseconds on the device, back to back, and the least on the host."""
        events, hosts = [torch.cuda.Event(enable_timing=True) for _ in range(repeats + 1)], []
        for event in events:
            hosts.append(self.run(plans))
            event.record()
        torch.cuda.synchronize()
        return statistics.median(a.elapsed_time(b) for a, b in itertools.pairwise(events)), min(hosts) * 1e3

    def profile(self, plans: list[StepPlan]) -> list[tuple[str, float]]:
        """Milliseconds by kernel. Chained kernels overlap, so each is charged from the end of the one before it."""
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
            self.run(plans * 2)
            torch.cuda.synchronize()
        kernels = [event for event in profiler.events() if event.device_type == torch.autograd.DeviceType.CUDA]
        kernels.sort(key=lambda event: event.time_range.end)
        totals: dict[str, float] = collections.defaultdict(float)
        for before, kernel in itertools.pairwise(kernels[len(kernels) // 2 - 1 :]):
            totals[kernel.name[:48]] += (kernel.time_range.end - before.time_range.end) / 1e3
        return sorted(totals.items(), key=lambda item: -item[1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("shape", type=Path, help="a folder with a config.json")
    parser.add_argument("--only", nargs="+", choices=SCENARIOS, default=list(SCENARIOS), metavar="SCENARIO")
    parser.add_argument("--profile", action="store_true", help="also show where each step's time goes")
    parser.add_argument("--no-groups", action="store_true", help="let each sequence read a shared prefix for itself")
    parser.add_argument("--fp8", action="store_true", help="keep the KV in fp8")
    parser.add_argument("--quantization", type=LoadQuantization, choices=list(LoadQuantization))
    parser.add_argument("--deterministic", action="store_true", help="use the kernels of that setting")
    options = parser.parse_args()

    config = load_config(options.shape, options.quantization)
    bench = Bench(options.shape, config, "fp8" if options.fp8 else "bfloat16", options.deterministic)
    torch.cuda.empty_cache()
    began, free = time.perf_counter(), torch.cuda.mem_get_info()[0]
    bench.start()
    print(f"{options.shape.name} on {torch.cuda.get_device_name()}: warm-up {time.perf_counter() - began:.1f} s")

    def plans(name: str) -> list[StepPlan]:
        return [bench.plan(step, names_groups=not options.no_groups) for step in SCENARIOS[name]]

    for name in options.only:
        device, host = bench.time(plans(name))
        print(f"{name:28} {device:8.3f} ms, host {host:6.3f} ms", flush=True)
    estimate = working_bytes(bench.decoder, MAX_BATCH_TOKENS, MAX_ROWS, graph_sets=1)
    print(f"memory besides weights and pool: {(free - torch.cuda.mem_get_info()[0]) >> 20} of {estimate >> 20} MiB")
    if options.profile:  # This comes last, since the profiler slows every later launch.
        for name in options.only:
            print(name)
            for kernel, milliseconds in bench.profile(plans(name))[:10]:
                print(f"    {milliseconds:8.3f} ms  {kernel}")


if __name__ == "__main__":
    main()
