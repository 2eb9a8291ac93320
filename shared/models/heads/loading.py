"""Finds a head's weights, and loads them beside its target's."""

import shlex
from pathlib import Path

import torch

from kvrelay.shared.errors import StartupError
from kvrelay.shared.models.decoder import Decoder
from kvrelay.shared.models.heads.config import HeadConfig
from kvrelay.shared.models.heads.eagle3 import Eagle3Head
from kvrelay.shared.models.heads.eagle3_config import Eagle3Config
from kvrelay.shared.models.heads.head import Head
from kvrelay.shared.models.heads.mtp import MtpHead
from kvrelay.shared.models.heads.mtp_config import MtpConfig
from kvrelay.shared.models.mesh import Mesh
from kvrelay.shared.models.source import split_revision
from kvrelay.shared.models.weights.checkpoint import Checkpoint, DummyCheckpoint
from kvrelay.shared.models.weights.loader import WeightLoader

_CONVERT = (
    "import sys, torch; from safetensors.torch import save_file; folder = sys.argv[1]; "
    'tensors = torch.load(folder + "/pytorch_model.bin", map_location="cpu", weights_only=True); '
    'save_file({k: v.contiguous().clone() for k, v in tensors.items()}, folder + "/model.safetensors")'
)


def check_has_safetensors(name: str, folder: Path) -> None:
    """Many EAGLE-3 heads are published only as pickles. `folder` is what `name`, a path or a hub id, led to."""
    if any(folder.glob("*.safetensors")):
        return
    if Path(name).expanduser().is_dir():
        command = shlex.join(["python", "-c", _CONVERT, str(folder)])
    else:
        model, revision = split_revision(name)
        copy, pin = model.rpartition("/")[2], ["--revision", revision] if revision else []
        download = shlex.join(["hf", "download", model, *pin, "--local-dir", copy])
        command = f"{download} && {shlex.join(['python', '-c', _CONVERT, copy])}"
    raise StartupError(
        f"the head {name} has no safetensors, and kvrelay loads no pickle, since that can run code. If it has a "
        f"pytorch_model.bin that you trust, convert that, and give the folder as --draft-model: {command}"
    )


def open_checkpoint(folder: Path, config: HeadConfig) -> Checkpoint:
    """The head's tensors. For an MTP head, `folder` is the target's."""
    checkpoint = Checkpoint(Path(folder), config.model.tensor_names)
    if isinstance(config, MtpConfig) and f"{config.modules.hidden_norm}.weight" not in checkpoint:
        raise StartupError(
            f"the checkpoint in {folder} has no MTP head (the tensors {config.modules.prefix}*); fine-tuning and "
            "quantizing often drop it"
        )
    return checkpoint


def load_draft_head(folder: Path, config: HeadConfig, target: Decoder, *, max_tokens: int, dummy: bool = False) -> Head:
    """Loads a head beside rank 0 of its target, and taps that for steps of up to `max_tokens`, padding included."""
    model = config.model
    if dummy:
        checkpoint: Checkpoint = DummyCheckpoint(target.device, target.dtype, model.norm_offset, has_head=True)
    else:
        checkpoint = open_checkpoint(folder, config)
    weights = WeightLoader(
        checkpoint=checkpoint,
        kernels=target.kernels,
        mesh=Mesh(),
        device=target.device,
        dtype=target.dtype,
        hidden_size=model.hidden_size,
        norm_eps=model.norm_eps,
        norm_offset=model.norm_offset,
        quantization=model.quantization,
    )
    try:
        head = _build(config, weights, target)
        head.load(checkpoint)
        head.tapped = target.tap(config.taps, max_tokens)
    except torch.OutOfMemoryError as error:
        raise StartupError(f"the head's weights do not fit in the free memory of {target.device}") from error
    finally:
        checkpoint.close()
    return head


def _build(config: HeadConfig, weights: WeightLoader, target: Decoder) -> Head:
    if isinstance(config, Eagle3Config):
        return Eagle3Head(config, weights, target)
    assert isinstance(config, MtpConfig)
    return MtpHead(config, weights, target)
