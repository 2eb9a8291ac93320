"""Images and files in a tool's result.

Agents give the model tools that read such files, and resend every result with each later turn. So to refuse one would
end the session for good, over something that the model asked for. What a user attaches is refused.
"""

from kvrelay.services.tokenizer.ignored import Ignored, Reason

_NOTE = "[The tool returned an image or a file, which is left out: you can read only text.]"


def note_for_media(kind: str, ignored: Ignored) -> str:
    """Reports a part of this type, and returns what the model reads in its place."""
    ignored.add(Reason.MEDIA, f"tool_result:{kind}")
    return _NOTE
