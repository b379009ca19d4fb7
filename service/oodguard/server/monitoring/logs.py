"""Logs as one JSON object a line, on standard error."""

import json
import logging
from datetime import UTC, datetime

logger = logging.getLogger("oodguard")


class JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "message": record.getMessage(),
            **getattr(record, "fields", {}),
        }
        if record.exc_info:
            entry["traceback"] = self.formatException(record.exc_info)
        return json.dumps(entry)


def configure_logs(level: str) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(JsonFormatter())
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    logging.captureWarnings(True)
    # No line shows these.
    logging.logThreads = logging.logProcesses = logging.logMultiprocessing = False
    logger.setLevel(level.upper())


def log(message: str, level: int = logging.INFO, **fields: object) -> None:
    # Not `logger.log`, which spends a third of its time on finding the caller's line.
    if logger.isEnabledFor(level):
        extra = {"fields": fields}
        logger.handle(logger.makeRecord(logger.name, level, "", 0, message, (), None, extra=extra))
