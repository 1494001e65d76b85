"""Log lines, as text or as JSON. They name requests by id and never hold what a caller sent."""

import json
import logging
from datetime import UTC, datetime

_FIELDS = ("request_id", "caller_request_id", "outcome", "seconds", "audio_seconds")


class _JsonFormatter(logging.Formatter):
    def __init__(self, process: str) -> None:
        super().__init__()
        self._process = process

    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        line = {"time": time, "level": record.levelname, "process": self._process, "message": record.getMessage()}
        line |= {field: getattr(record, field) for field in _FIELDS if hasattr(record, field)}
        if record.exc_info:
            line["traceback"] = self.formatException(record.exc_info)
        return json.dumps(line)


def set_up_logging(as_json: bool = False, worker: str | None = None) -> None:
    handler, prefix = logging.StreamHandler(), f"[{worker}] " if worker else ""
    text = logging.Formatter(f"%(levelname)s {prefix}%(message)s")
    handler.setFormatter(_JsonFormatter(worker or "api") if as_json else text)
    logging.basicConfig(handlers=[handler], force=True)
    logging.captureWarnings(True)
    logging.getLogger("omni_serve").setLevel(logging.INFO)


def logs_are_json() -> bool:
    return any(isinstance(handler.formatter, _JsonFormatter) for handler in logging.getLogger().handlers)
