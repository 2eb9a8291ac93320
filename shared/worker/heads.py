"""Sets up --speculative eagle3 and mtp: checks the head against the target, and loads it."""

from pathlib import Path

from kvrelay.shared.cache.keys import digest_fields
from kvrelay.shared.engine.execution.graphs import most_padded_tokens
from kvrelay.shared.engine.settings import LoadFormat, Speculation
from kvrelay.shared.engine.speculation.drafter import Drafter
from kvrelay.shared.errors import StartupError
from kvrelay.shared.models.architecture import ModelConfig
from kvrelay.shared.models.decoder import Decoder
from kvrelay.shared.models.heads.config import HeadConfig
from kvrelay.shared.models.heads.eagle3_config import read_eagle3
from kvrelay.shared.models.heads.loading import check_has_safetensors, load_draft_head, open_checkpoint
from kvrelay.shared.models.heads.mtp import MtpHead
from kvrelay.shared.models.heads.mtp_config import read_mtp
from kvrelay.shared.models.heads.reloading import MtpWeights
from kvrelay.shared.models.long_tail.config import LongTailConfig
from kvrelay.shared.models.model import Model
from kvrelay.shared.models.source import resolve_model, split_revision
from kvrelay.shared.models.weights.checkpoint import DUMMY_SEED
from kvrelay.shared.models.weights.digest import WeightsWatch
from kvrelay.shared.models.weights.reloadable import Reloadable
from kvrelay.shared.runtime.logs import Logger
from kvrelay.shared.worker.settings import WorkerSettings

log = Logger(__name__)

HEADS = Speculation.EAGLE3, Speculation.MTP


def describe_head(settings: WorkerSettings, target: ModelConfig) -> HeadConfig:
    """It refuses what cannot work, before the target's weights are downloaded."""
    if isinstance(target, LongTailConfig):
        raise StartupError(
            f"--speculative {settings.speculative} reads the model's hidden states, and a {target.model_type} model "
            "has no family of its own; --speculative draft and ngram work with it"
        )
    has_weights = settings.load_format != LoadFormat.DUMMY
    if settings.speculative == Speculation.EAGLE3:
        eagle3 = read_eagle3(_eagle3_folder(settings, weights=False), target)
        if has_weights:
            check_has_safetensors(str(settings.draft_model), _eagle3_folder(settings, weights=True))
        return eagle3
    if settings.draft_model:
        raise StartupError("--draft-model has no use with --speculative mtp, whose head is a part of --model")
    config = read_mtp(target)
    if has_weights and (folder := Path(settings.model).expanduser()).is_dir():
        open_checkpoint(folder, config).close()  # Loading the target may take minutes.
    return config


def load_head_drafter(settings: WorkerSettings, folder: Path, target: Model, max_step_tokens: int) -> Drafter:
    """Call it on rank 0, before any graph is captured. `folder` is the target's."""
    assert isinstance(target, Decoder)
    if not target.can_generate:
        raise StartupError(f"--speculative {settings.speculative} needs a --model that has an output layer")
    config, is_dummy = describe_head(settings, target.config), settings.load_format == LoadFormat.DUMMY
    watch = None  # An MTP head's weights are among the target's, which every page key names.
    if settings.speculative == Speculation.EAGLE3:
        folder = _eagle3_folder(settings, weights=not is_dummy)
        watch = None if is_dummy else WeightsWatch(folder)
    head = load_draft_head(folder, config, target, max_tokens=most_padded_tokens(max_step_tokens), dummy=is_dummy)
    log.info(
        "loaded the drafting head",
        kind=settings.speculative,
        after_layers=config.taps.depths or "all",
        vocabulary=config.draft_vocab_size,
    )
    fields: dict[str, bytes | str] = {"weights": watch.digest() if watch else str(DUMMY_SEED), **config.key_fields()}
    fields |= config.model.quantization.key_fields(has_fp8_units=target.kernels.has_fp8_units(target.device))
    return Drafter(head, digest=digest_fields(fields), num_parameters=config.parameters_per_draft)


def reloadable_head(settings: WorkerSettings, folder: Path, drafter: Drafter | None) -> list[Reloadable]:
    """What a live update must replace of the drafter. An EAGLE-3 head has a checkpoint of its own, and stays."""
    if drafter and isinstance(drafter.network, MtpHead) and settings.load_format != LoadFormat.DUMMY:
        return [MtpWeights(drafter.network, folder)]
    return []


def keep_tokens_for_head(settings: WorkerSettings, target: Model) -> None:
    """For the ranks that have no head, whose steps must still have the shapes of rank 0's."""
    if settings.speculative in HEADS and isinstance(target, Decoder):
        target.keep_tokens_for(describe_head(settings, target.config).taps)


def _eagle3_folder(settings: WorkerSettings, *, weights: bool) -> Path:
    if not settings.draft_model:
        raise StartupError("--speculative eagle3 needs --draft-model, an EAGLE-3 head that was trained for --model")
    return resolve_model(*split_revision(settings.draft_model), weights=weights)
