"""The process group that steps use: NCCL between GPUs and gloo on the CPU, within this host."""

import os
import sys

import torch
import torch.distributed as dist

from kvrelay.shared.models.mesh import Mesh

_LOOPBACK = "lo" if sys.platform == "linux" else "lo0"
_ENVIRONMENT = {
    # Neither library authenticates its peers, and both would otherwise listen on the host's public address.
    "GLOO_SOCKET_IFNAME": _LOOPBACK,
    "NCCL_SOCKET_IFNAME": f"={_LOOPBACK}",
    "NCCL_IB_DISABLE": "1",
    "NCCL_RAS_ENABLE": "0",
    "TORCH_NCCL_DUMP_ON_TIMEOUT": "0",  # Otherwise torch would poll the rendezvous file for ever.
}


def join_group(rendezvous: str, mesh: Mesh, device: torch.device) -> None:
    """Returns once every rank has joined. From then on the file at `rendezvous` is not needed."""
    os.environ.update(_ENVIRONMENT)
    cuda = device.type == "cuda"
    dist.init_process_group(
        "nccl" if cuda else "gloo",
        store=dist.FileStore(rendezvous, mesh.size),  # torch's TCP store would listen on every interface.
        rank=mesh.rank,
        world_size=mesh.size,
        device_id=device if cuda else None,
    )
    # NCCL connects on first use, which must be neither inside a graph's capture nor in a request's first step.
    probe = torch.zeros(1, dtype=torch.int32, device=device)
    dist.broadcast(probe, 0)
    dist.all_reduce(probe)
    probe.item()
