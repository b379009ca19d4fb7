"""Features kept on disk by graph and pixels, so that a second fit does not run the network."""

import os
import secrets
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from oodguard_training.progress import say

LARGEST_CACHE_BYTES = 2_000_000_000


def default_cache() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "oodguard"


class FeatureCache:
    """One graph's rows by pixel digest. With no folder, they last as long as this object."""

    def __init__(self, folder: Path | None, key: str) -> None:
        self._file = folder and folder / f"{key}.features"
        self.rows: dict[int, Tensor] = {}
        self._stored = 0
        try:
            if self._file and self._file.exists():
                tensors = load_file(self._file)
                self.rows = dict(zip(tensors["digests"].tolist(), tensors["rows"], strict=True))
                self._stored = len(self.rows)
                self._file.touch()
        except (OSError, SafetensorError, KeyError, ValueError) as error:
            say(f"The cache {self._file} is not used: {error}")

    def save(self) -> None:
        """Write the rows, if there are new ones, and drop the files used longest ago."""
        if not self._file or len(self.rows) == self._stored:
            return
        most = LARGEST_CACHE_BYTES // next(iter(self.rows.values())).nbytes
        digests = list(self.rows)[-most:]
        tensors = {
            "digests": torch.tensor(digests, dtype=torch.uint64),
            "rows": torch.stack([self.rows[digest] for digest in digests]),
        }
        partial = self._file.with_suffix(f".{secrets.token_hex(4)}.features")
        try:
            self._file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            save_file(tensors, partial)
            partial.replace(self._file)
            self._stored = len(self.rows)
            _prune(self._file.parent)
        except (OSError, SafetensorError) as error:
            say(f"The features are not cached, as {self._file} cannot be written: {error}")


def _prune(folder: Path) -> None:
    newest, *others = sorted(folder.glob("*.features"), key=lambda file: -file.stat().st_mtime)
    total = newest.stat().st_size
    for file in others:
        if (total := total + file.stat().st_size) > LARGEST_CACHE_BYTES:
            file.unlink()
