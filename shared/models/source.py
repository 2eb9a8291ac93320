"""Finds a model's folder, downloading it from the Hugging Face hub if need be."""

import glob
from pathlib import Path

from kvrelay.shared.errors import StartupError
from kvrelay.shared.models.files import indexed_names

_DESCRIPTION_FILES = ["*.json", "*.jinja", "tokenizer*.model", "merges.txt", "vocab.txt"]
# `*.safetensors` would also fetch `consolidated.safetensors`, a second copy of the weights in Mistral's repositories.
# The second pattern finds the layers that follow an embedding model's pooling, such as 2_Dense.
_WEIGHT_FILES = ["model*.safetensors", "[0-9]_*/model.safetensors"]
_OTHER_FORMATS = ["original/*", "onnx/*", "openvino/*", "runs/*"]
_PATH_PREFIXES = (".", "/", "~")  # No hub id begins with one of these.


def split_revision(location: str) -> tuple[str, str | None]:
    """A hub id may end in `@revision`. A folder keeps any `@` in its name."""
    model, _, revision = location.partition("@")
    if location.startswith(_PATH_PREFIXES) or Path(location).exists() or Path(model).exists():
        return location, None
    return model, revision or None


def resolve_model(model: str, revision: str | None, *, weights: bool) -> Path:
    """The folder of `model`, a path or a hub id. Weights are downloaded only if `weights` is set."""
    path = Path(model).expanduser()
    if path.is_dir():
        return path
    if path.exists():
        raise StartupError(f"model {model!r} is a file; give the folder that holds config.json and the safetensors")
    if model.startswith(_PATH_PREFIXES):
        raise StartupError(f"model folder {model!r} does not exist")
    name, at, _ = model.partition("@")
    if at and name and Path(name).is_dir():
        raise StartupError(f"model {model!r} does not exist, and {name!r} is a folder, which has no revisions")
    if at:
        raise StartupError(f"model {model!r} is not a folder, and takes no @revision; for --model, use --revision")

    # These are imported late, because a model in a folder does not need the hub client.
    from huggingface_hub import errors

    from kvrelay.shared.models import hub
    from kvrelay.shared.models.progress import download_progress

    wanted = _DESCRIPTION_FILES + (_WEIGHT_FILES if weights else [])
    try:
        with download_progress(model):
            folder = hub.download(model, revision, wanted, unwanted=_OTHER_FORMATS)
            # An index may also list files of other names, such as layers-0.safetensors and mtp.safetensors.
            if weights and (missing := [name for name in indexed_names(folder) if not (folder / name).is_file()]):
                wanted += [glob.escape(name) for name in missing if name.endswith(".safetensors")]
                folder = hub.download(model, revision, wanted, unwanted=_OTHER_FORMATS)
            return folder
    except StartupError:
        raise
    except errors.GatedRepoError as error:
        raise StartupError(f"model {model!r} is gated: accept its licence on the hub and set HF_TOKEN") from error
    except errors.RevisionNotFoundError as error:
        raise StartupError(f"model {model!r} has no revision {revision!r}") from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise StartupError(
            f"model {model!r} is neither a folder nor a model on the Hugging Face hub (a private one needs HF_TOKEN)"
        ) from error
    except Exception as error:  # The hub client lets its HTTP library's errors through.
        subject = f"its revision {revision!r} " if revision else ""
        raise StartupError(f"model {model!r} is not a folder, and {subject}could not be downloaded: {error}") from error
