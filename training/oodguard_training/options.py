"""Declaring a job's option once, for Python and the command line, and the options that jobs share.

The commands read this and each job's `config.py`, so none of them imports anything heavy.
"""

import inspect
import os
from collections.abc import Callable
from dataclasses import MISSING, dataclass, field, fields
from typing import Any

from oodguard.errors import UsageError
from oodguard.options import DEFAULT_REJECT_RATE, Device

Folder = str | os.PathLike[str]


@dataclass(frozen=True)
class Option:
    """`parse` makes the value from text, where the command line has no type for it."""

    help: str
    panel: str | None = None
    flags: str | None = None
    metavar: str | None = None
    least: float | None = None
    most: float | None = None
    parse: Callable[[str], Any] | None = None


def option[Value](default: Value, meaning: str, panel: str | None = None, **details: Any) -> Value:
    """A dataclass field that is also a command-line option."""
    return field(default=default, metadata={"option": Option(meaning, panel, **details)})


POOL_OPTIONS = {
    "outliers": ((), "Photos of none of your classes: a folder or a named set. Repeatable."),
    "skip_outliers": (None, "A text file of outlier subfolders to leave out, one a line."),
    "adopt_outliers": (
        None,
        "A text file of outlier subfolders to train on as yours: class/subfolder.",
    ),
    "cache": (None, "For decoded pixels; by default ~/.cache/oodguard."),
}


def pool_option(name: str) -> Any:
    """An option of the jobs that train on outliers. Each job places it among its own."""
    return option(*POOL_OPTIONS[name], "Data")


def flag_of(name: str) -> str:
    return f"--{name.replace('_', '-')}"


class Config:
    """The base of a dataclass of options. It parses text, and holds numbers to their limits."""

    def __post_init__(self) -> None:
        for each in fields(self):  # type: ignore[arg-type]
            declared, value = each.metadata.get("option"), getattr(self, each.name)
            if declared is None or value is None:
                continue
            if declared.parse and isinstance(value, str):
                try:
                    object.__setattr__(self, each.name, declared.parse(value))
                except ValueError:
                    raise UsageError(
                        f"{flag_of(each.name)} cannot be {value}. {declared.help}"
                    ) from None
            if declared.least is not None and not value >= declared.least:
                raise UsageError(
                    f"{flag_of(each.name)} must be at least {declared.least}, not {value}."
                )
            if declared.most is not None and not value <= declared.most:
                raise UsageError(
                    f"{flag_of(each.name)} must be at most {declared.most}, not {value}."
                )


def keyword_parameters(config: Any) -> list[inspect.Parameter]:
    """The options of a `Config`, as the parameters of a function."""
    return [
        inspect.Parameter(
            each.name, inspect.Parameter.KEYWORD_ONLY, default=each.default, annotation=each.type
        )
        for each in fields(config)
        if each.default is not MISSING
    ]


@dataclass(frozen=True, kw_only=True)
class JobConfig(Config):
    """What every job that writes a bundle takes."""

    device: Device = option("auto", "auto uses a GPU if there is one.")
    overwrite: bool = option(False, "Replace an existing bundle.")
    seed: int = option(0, "Decides the split, and any training.", least=0)
    max_error: float | None = option(
        None, "The most wrong labels among answers that are neither rejected nor uncertain."
    )
    keep_all: bool = option(False, "Set aside no junk and no probable wrong label.")
    groups: bool = option(True, "Keep photos that belong together on one side of every split.")
    case_sensitive: bool = option(False, "Take Cat and cat for two classes.")
    force: bool = option(False, "Write the bundle even if it lets in what it should reject.")


@dataclass(frozen=True, kw_only=True)
class BundleConfig(JobConfig):
    """What `fit` and `train` take."""

    reject_rate: float = option(DEFAULT_REJECT_RATE, "The share of your own photos to reject.")
    confidence: float | None = option(None, "Keep under the reject rate with this probability.")
    calibration: Folder | None = option(
        None, "Photos that set γ, in place of a val split.", metavar="DIR"
    )
    white_level: int | None = option(
        None, "White in 16-bit photos, as 4095. Else learnt from them.", least=255, most=65_535
    )
    half: bool = option(False, "Store the weights in half precision.")
    serving_only: bool = option(False, "Leave out the files that attacks and add-class need.")
