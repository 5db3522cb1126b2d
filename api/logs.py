"""The daemon's log, on standard error, as text or as one JSON object a line."""

import json
import logging
from datetime import UTC, datetime

from dispatcher.model.text import printable

_STANDARD = {*vars(logging.makeLogRecord({})), "message", "color_message"}


def configure(*, as_json: bool, level: str) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Json() if as_json else _Text())
    # Libraries stay at WARNING: below it, some log requests with their credentials.
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    for package in ("api", "dispatcher"):
        logging.getLogger(package).setLevel(level.upper())
    logging.captureWarnings(True)


def _time(record: logging.LogRecord) -> str:
    return datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")


class _Text(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:  # noqa: N802
        return f"{_time(record)} {record.levelname:7} {printable(record.message)}"


class _Json(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": _time(record),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
        } | {key: value for key, value in vars(record).items() if key not in _STANDARD}
        if record.exc_info:
            entry["exception"] = self.formatException(record.exc_info)
        return json.dumps(entry, default=str)
