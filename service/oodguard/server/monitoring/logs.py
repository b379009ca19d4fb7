"""Logs as one JSON object a line, on standard error."""

import json
import logging
import sys
import time
from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache

logger = logging.getLogger("oodguard")


class JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        fields = getattr(record, "fields", {})
        if record.exc_info:
            fields = {**fields, "traceback": self.formatException(record.exc_info)}
        return _line(record.created, record.levelno, record.getMessage(), fields)


def configure_logs(level: str) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(JsonFormatter())
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    logging.captureWarnings(True)
    logger.setLevel(level.upper())


def log(message: str, level: int = logging.INFO, **fields: object) -> None:
    # Written directly, since a record and its handler cost twice as much as the line.
    if logger.isEnabledFor(level) and sys.stderr:
        with suppress(OSError):  # A full disk must not fail the request.
            sys.stderr.write(f"{_line(time.time(), level, message, fields)}\n")


def _line(at: float, level: int, message: str, fields: Mapping[str, object]) -> str:
    when = f"{_second(int(at))}.{int(at % 1 * 1000):03}+00:00"
    name = logging.getLevelName(level).lower()
    return json.dumps({"time": when, "level": name, "message": message, **fields})


@lru_cache(1)
def _second(since_epoch: int) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(since_epoch))
