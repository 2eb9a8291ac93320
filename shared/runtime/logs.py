"""One line an event, plain or JSON. Values are always quoted or escaped, so no text can forge a line."""

import json
import logging
import re
import sys
from datetime import UTC, datetime
from typing import Any


class Logger:
    """`log.info("worker joined", address=address)`: a fixed phrase, and whatever varies as fields."""

    def __init__(self, name: str) -> None:
        self._logger = logging.getLogger(name)

    def debug(self, event: str, /, **fields: Any) -> None:
        self._logger.debug(event, extra={"fields": fields})

    def info(self, event: str, /, **fields: Any) -> None:
        self._logger.info(event, extra={"fields": fields})

    def warning(self, event: str, /, **fields: Any) -> None:
        self._logger.warning(event, extra={"fields": fields})

    def error(self, event: str, /, **fields: Any) -> None:
        self._logger.error(event, extra={"fields": fields})

    def exception(self, event: str, /, **fields: Any) -> None:
        self._logger.exception(event, extra={"fields": fields})

    def failure(self, event: str, error: BaseException, /, **fields: Any) -> None:
        """Like `exception`, for an error that is not being handled at the moment."""
        self._logger.error(event, exc_info=error, extra={"fields": fields})


class _Formatter(logging.Formatter):
    def __init__(self, service: str, as_json: bool) -> None:
        super().__init__()
        self._service = service
        self._as_json = as_json

    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")
        level, event = record.levelname.lower(), record.getMessage()
        fields = dict(getattr(record, "fields", {}))
        if record.exc_info:
            fields["traceback"] = self.formatException(record.exc_info)
        if self._as_json:
            return json.dumps(
                {"time": time, "level": level, "service": self._service, "event": event} | fields, default=str
            )
        pairs = "".join(f" {name}={_plain(value)}" for name, value in fields.items())
        return f"{time} {level:<7} {self._service}: {event if event.isprintable() else json.dumps(event)}{pairs}"


def _plain(value: Any) -> str:
    text = f"{value:.4g}" if isinstance(value, float) else str(value)
    return text if re.fullmatch(r"[\w.:/@+,-]+", text, re.ASCII) else json.dumps(text)


def configure_logging(service: str, level: str, log_format: str) -> None:
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(_Formatter(service, log_format == "json"))
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    logging.getLogger("kvrelay").setLevel(level.upper())
    logging.captureWarnings(True)
