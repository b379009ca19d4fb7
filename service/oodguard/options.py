"""Choices and defaults that the CLI shows, kept free of slow imports."""

from typing import Literal

Device = Literal["auto", "cpu", "cuda"]

DEFAULT_BUNDLE = "clothing"
DEFAULT_HOST = "127.0.0.1"
DEFAULT_PORT = 8000
DEFAULT_REJECT_RATE = 0.05
DEFAULT_TOP_K = 5
