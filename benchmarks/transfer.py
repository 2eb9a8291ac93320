"""GB/s between a worker's pool and a real store, with leases and checksums, through the code that workers run.

python -m benchmarks.transfer benchmarks/shapes/llama-3.1-8b
"""

import argparse
import contextlib
import statistics
import time
from pathlib import Path

import torch
from prometheus_client import CollectorRegistry

from benchmarks.store import RUNS, new_chains, running_store
from kvrelay.shared.engine.execution.pool import Pool
from kvrelay.shared.models.config import load_config
from kvrelay.shared.models.mesh import Mesh
from kvrelay.shared.offload.copier import PageCopier
from kvrelay.shared.offload.transfer import PageTransfer
from kvrelay.shared.rpc.channel import Dialer
from kvrelay.shared.store_client.client import StoreClient

PAGE_SIZE = 64


def round_trip(transfer: PageTransfer, pool: Pool, count: int) -> tuple[float, float]:
    """Seconds to write the first `count` pages, and to pull them into the next `count`, one batch at a time."""
    kind, kv = pool.layout.groups[0], pool.slabs
    [chain] = new_chains(1, count)
    batches = [
        range(start, min(start + transfer.batch_pages, count)) for start in range(0, count, transfer.batch_pages)
    ]
    kv[count : 2 * count] = 0
    kv[:count].normal_().sum().item()
    began = time.perf_counter()
    for batch in batches:
        transfer.write(kind, [chain[page] for page in batch], [(page,) for page in batch], durable=False)
    written = time.perf_counter()
    for batch in batches:
        transfer.pull(kind, [chain[page].key for page in batch], [(count + page,) for page in batch])
    pulled = time.perf_counter()
    if not torch.equal(kv[:count], kv[count : 2 * count]):
        raise SystemExit("the pages that came back differ from those written")
    return written - began, pulled - written


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("shape", type=Path, help="a folder with a config.json")
    parser.add_argument("--tokens", type=int, default=8192, help="of the prompt that is moved")
    options = parser.parse_args()
    config, count = load_config(options.shape), options.tokens // PAGE_SIZE
    layout = config.cache_layout("bfloat16", PAGE_SIZE)
    if len(layout.groups) > 1:
        raise SystemExit("give a shape whose layers all keep the same kind of page")
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    pool = Pool(layout, Mesh(), device, num_slabs=2 * count, max_rows=1, max_tokens=1)
    page_format, kv, copier = layout.groups[0].format, pool.slabs, PageCopier(pool)
    print(f"{options.shape.name}, {options.tokens} tokens, {torch.cuda.get_device_name() if kv.is_cuda else 'CPU'}")
    with running_store(None, arena=str(4 * count * page_format.page_bytes)) as store:
        for path, attach, pages in (("arena", True, count), ("gRPC frames", False, max(1, count // 8))):
            client = StoreClient(store.address, Dialer(), attach_arena=attach, on_map=copier.pin)
            with contextlib.closing(client):
                client.start(60)
                transfer = PageTransfer(client, copier, layout, CollectorRegistry(), on_cuda=kv.is_cuda)
                runs = [round_trip(transfer, pool, pages) for _ in range(1 + RUNS)][1:]
            out, back = (
                pages * page_format.page_bytes / statistics.median(each) / 1e9 for each in zip(*runs, strict=True)
            )
            print(f"{path:<12} to the store {out:6.2f} GB/s, from it {back:6.2f} GB/s", flush=True)


if __name__ == "__main__":
    main()
