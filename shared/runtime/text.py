"""Text files as people save them: in any Unicode encoding, with any line ending."""

import json
import re


def decode_text(data: bytes) -> str:
    """With `\\n` line endings. Raises ValueError rather than guess at a legacy encoding."""
    encoding = json.detect_encoding(data)  # This tells UTF-8, -16 and -32 apart by the BOM or the zero bytes.
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = len(re.split(r"\r\n?|\n", data[: error.start].decode(encoding, "replace")))
        raise ValueError(f"line {line} is not valid {encoding.upper()}; save the file as UTF-8") from None
    if "\0" in text:
        raise ValueError("this is not a text file; save it as UTF-8")
    return re.sub(r"\r\n?", "\n", text).removesuffix("\x1a")
