"""Finds an adapter's folder. A location is an absolute path, or a Hugging Face id with an optional `@revision`."""

from pathlib import Path

from kvrelay.shared.errors import Code, RequestError

CONFIG_FILE, WEIGHTS_FILE = "adapter_config.json", "adapter_model.safetensors"


def find_folder(location: str) -> Path:
    """The adapter's folder, which is downloaded if need be."""
    if (folder := Path(location)).is_absolute():
        if not folder.is_dir():
            message = f"{location!r} is not a folder; give the one that holds {CONFIG_FILE}"
            raise RequestError(Code.NOT_FOUND, message, "lora_path")
        return folder

    from kvrelay.shared.models import hub

    name, _, revision = location.partition("@")
    try:
        return hub.download(name, revision or None, [CONFIG_FILE, WEIGHTS_FILE])
    except Exception as error:  # The hub client lets its HTTP library's errors through.
        message = f"{location!r} is not a folder, and could not be downloaded from the Hugging Face hub: {error}"
        raise RequestError(Code.NOT_FOUND, message, "lora_path") from None


def fixed_location(location: str, folder: Path) -> str:
    """Where others find the same files. A branch may move, so it gives way to the commit, which names the folder."""
    return location if Path(location).is_absolute() else f"{location.partition('@')[0]}@{folder.name}"
