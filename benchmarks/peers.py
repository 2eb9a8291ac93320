"""GB/s from one store to another over loopback TCP, for pages of 8 MiB and several numbers of sockets.

python -m benchmarks.peers

"Checked" runs the code that workers run: it leases the pages from the pulling store, copies them to the pool (on the
GPU, if there is one) and compares their checksums. "Arena to arena" only leases them. Neither store writes to its
backend meanwhile.
"""

import argparse
import contextlib
import os
import statistics
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import torch
from prometheus_client import CollectorRegistry

from benchmarks.store import RUNS, Chain, Store, new_chains, running_store
from kvrelay.services.cache_store.settings import PeerSettings
from kvrelay.shared.engine.execution.pool import Pool
from kvrelay.shared.models.config import load_config
from kvrelay.shared.models.mesh import Mesh
from kvrelay.shared.offload.copier import PageCopier
from kvrelay.shared.offload.transfer import PageTransfer
from kvrelay.shared.rpc.channel import Dialer
from kvrelay.shared.store_client.client import StoreClient
from kvrelay.v1 import cache_store_pb2 as pb

SHAPE = Path(__file__).parent / "shapes" / "llama-3.1-8b"
PAGE_SIZE = 64
# A worker pulls so many prompts at a time.
NUM_CHAINS = 2


class Workload:
    """A pool of random pages, and the chains under which they are stored."""

    def __init__(self, chain_pages: int) -> None:
        layout = load_config(SHAPE).cache_layout("bfloat16", PAGE_SIZE)
        device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        self.pool = Pool(layout, Mesh(), device, num_slabs=NUM_CHAINS * chain_pages, max_rows=1, max_tokens=1)
        self.kind = layout.groups[0]
        self.num_bytes = NUM_CHAINS * chain_pages * self.kind.format.page_bytes
        self._chains = new_chains(NUM_CHAINS, chain_pages)
        self._copier = PageCopier(self.pool)

    def attach(self, store: Store, exits: contextlib.ExitStack) -> PageTransfer:
        client = StoreClient(store.address, Dialer(), on_map=self._copier.pin)
        exits.enter_context(contextlib.closing(client)).start(60)
        layout, on_cuda = self.pool.layout, self.pool.slabs.is_cuda
        return PageTransfer(client, self._copier, layout, CollectorRegistry(), on_cuda=on_cuda)

    def store_pages(self, transfer: PageTransfer) -> None:
        slabs = self.pool.slabs
        slabs[0].normal_()
        for number in range(1, len(slabs)):  # The pages only have to differ.
            torch.add(slabs[0], number, out=slabs[number])
        if slabs.is_cuda:
            torch.cuda.synchronize()
        for chain in self._chains:
            if not all(transfer.write(self.kind, chain, self._slabs(chain), durable=False)):
                raise SystemExit("the source did not take every page")

    def pull_checked(self, transfer: PageTransfer, peer: str, chain: Chain, start: int) -> int:
        keys = [entry.key for entry in chain[start:]]
        slabs = self._slabs(chain)[start : start + transfer.batch_pages]
        return len(transfer.pull(self.kind, keys, slabs, peers=[peer]))

    def lease_only(self, transfer: PageTransfer, peer: str, chain: Chain, start: int) -> int:
        keys, step = [entry.key for entry in chain[start:]], transfer.batch_pages
        page_bytes = self.kind.format.page_bytes
        with transfer.store.read(keys[:step], page_bytes, peers=[peer], ahead=keys[step : 2 * step]) as pages:
            return len(pages)

    def gigabytes_per_second(self, puller: Store, pull_batch: Callable[[Chain, int], int]) -> float:
        """One run, into an empty arena."""

        def pull(chain: Chain) -> None:
            start = 0
            while start < len(chain):
                if not (count := pull_batch(chain, start)):
                    raise SystemExit(f"page {start} of a chain did not arrive, or was damaged")
                start += count

        puller.flush(pb.STORE_TIER_MEMORY)
        with ThreadPoolExecutor(NUM_CHAINS) as threads:
            began = time.perf_counter()
            list(threads.map(pull, self._chains))
            return self.num_bytes / (time.perf_counter() - began) / 1e9

    def _slabs(self, chain: Chain) -> list[tuple[int, ...]]:
        first = self._chains.index(chain) * len(chain)
        return [(first + number,) for number in range(len(chain))]


def start_stores(arena_bytes: int, socket_counts: Sequence[int], exits: contextlib.ExitStack) -> list[Store]:
    """The source, and then a pulling store for each number of sockets."""

    def start(flags: str) -> Store:
        return exits.enter_context(running_store(None, str(arena_bytes), flags))

    with ThreadPoolExecutor() as threads:
        return list(threads.map(start, ["", *(f"--peer-sockets {count}" for count in socket_counts)]))


def report(workload: Workload, socket_counts: Sequence[int], timing: contextlib.AbstractContextManager) -> None:
    """`timing` is entered around the timed runs."""
    with contextlib.ExitStack() as exits:
        source, *pullers = start_stores(workload.num_bytes * 9 // 8, socket_counts, exits)
        with ThreadPoolExecutor() as threads:  # Pinning an arena takes a while.
            writer, *transfers = threads.map(partial(workload.attach, exits=exits), (source, *pullers))
        workload.store_pages(writer)
        peer = source.stub.Heartbeat(pb.HeartbeatRequest()).peer_address
        print(f"{'sockets':>8}{'checked, GB/s':>16}{'arena to arena':>17}")
        with timing:
            for count, puller, transfer in zip(socket_counts, pullers, transfers, strict=True):
                check, lease = (partial(way, transfer, peer) for way in (workload.pull_checked, workload.lease_only))
                workload.gigabytes_per_second(puller, check)  # This dials, and tells the store how fast the link is.
                checked = statistics.median(workload.gigabytes_per_second(puller, check) for _ in range(RUNS))
                leased = workload.gigabytes_per_second(puller, lease)
                note = "   the default" if count == PeerSettings.peer_sockets else ""
                print(f"{count:>8}{checked:>16.2f}{leased:>17.2f}{note}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--sockets", type=int, nargs="+", default=[1, 2, 4, 8, 16], metavar="N")
    default_pages = 64 if torch.cuda.is_available() else 8
    parser.add_argument("--pages", type=int, default=default_pages, help=f"in each of {NUM_CHAINS} chains")
    options = parser.parse_args()
    workload = Workload(options.pages)
    device = torch.cuda.get_device_name() if workload.pool.slabs.is_cuda else "the CPU"
    print(
        f"{NUM_CHAINS} chains of {options.pages} pages of 8 MiB, over loopback, on {os.cpu_count()} cores; "
        f"checksums on {device}; checked is the median of {RUNS} runs"
    )
    report(workload, options.sockets, contextlib.nullcontext())


if __name__ == "__main__":
    main()
