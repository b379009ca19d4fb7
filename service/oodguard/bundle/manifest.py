"""The schema of a bundle's `manifest.json`."""

from typing import Annotated, Literal, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    JsonValue,
    PositiveInt,
    StringConstraints,
    field_validator,
)

from oodguard.calibration import Calibration
from oodguard.images import InputSpec

FORMAT_VERSION = 2

# A bare name, so that a manifest cannot point outside its folder.
FileName = Annotated[str, StringConstraints(pattern=r"^[A-Za-z0-9][A-Za-z0-9._-]*$")]


class _Section(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)


class CalibrationRecord(_Section):
    threshold: float
    reject_rate: float
    confidence: float | None = None
    n: PositiveInt
    class_counts: list[int] | None = Field(None, description="Images predicted as each class.")
    groups: PositiveInt | None = Field(None, description="Set if the n are not independent.")
    max_error: float | None = None

    @classmethod
    def of(cls, calibration: Calibration, class_counts: list[int] | None) -> Self:
        return cls(
            threshold=calibration.threshold,
            reject_rate=calibration.reject_rate,
            confidence=calibration.confidence,
            n=len(calibration.scores),
            class_counts=class_counts,
            groups=calibration.groups,
            max_error=calibration.errors.max_error,
        )


class Architecture(_Section):
    """How the training package rebuilds the torch guard. `builder` is a key, never imported."""

    builder: str
    arguments: dict[str, JsonValue]


class Probe(_Section):
    """What a synthetic input must score, wherever the bundle is served."""

    score: float
    tolerance: float
    logits: list[float] = Field([], description="The first few classes'.")
    logit_tolerance: float = Field(0, description="On the root mean square of their errors.")


class Manifest(_Section):
    format_version: Literal[1, 2] = 1
    name: str
    classes: list[str] = Field(min_length=1)
    input: InputSpec
    method: str
    calibration: CalibrationRecord
    score_tolerance: float = Field(description="How far batch or device may move a score.")
    probes: list[Probe] = []
    cuda_variants: list[FileName] = Field([], description="Graphs for CUDA, the fastest first.")
    cpu_variants: dict[str, list[Probe]] = Field(
        {}, description="Lossy runtimes that kept the verdicts, each with its own probes."
    )
    checksums: dict[FileName, str] = Field(description="SHA-256 of each file.")
    architecture: Architecture | None = None
    provenance: dict[str, JsonValue] = Field(description="How the bundle was made.")

    @field_validator("input", mode="before")
    @classmethod
    def _keeps_its_decoding(cls, spec: object) -> object:
        """A manifest that names no white level was calibrated without one."""
        return {"white_level": None} | spec if isinstance(spec, dict) else spec


def format_version(calibration: Calibration) -> Literal[1, 2]:
    """Format 2 adds lessons. A release that would serve the graph without them refuses it."""
    return 2 if calibration.taught else 1
