"""The command `oodguard fit`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from oodguard.errors import UsageError
from oodguard.options import DEFAULT_REJECT_RATE, Device
from oodguard.text import printable
from oodguard_training.fitting.options import DETECTORS, FitOptions, Interpolation, PresetName


def _own(meaning: str, *names: str, **more: Any) -> Any:
    return Option(*names, help=meaning, rich_help_panel="Your own classifier", **more)


def fit(
    data: Annotated[
        Path, Argument(help="class/image, or train|val|test/class/image.", metavar="DATA")
    ],
    output: Annotated[Path, Option("--output", "-o", help="The bundle's folder.")],
    preset: Annotated[
        PresetName,
        Option(help="fast: MobileNetV3-L; balanced and best: DINOv2-S at 140 and 224 px."),
    ] = FitOptions.preset,
    backbone: Annotated[
        str | None, Option(help="Any pretrained timm model, in place of the preset.")
    ] = None,
    size: Annotated[
        int | None, Option(min=8, max=2048, help="The input's side, in pixels.")
    ] = None,
    detector: Annotated[str, Option(help=f"{', '.join(DETECTORS)}.")] = FitOptions.detector,
    outliers: Annotated[
        Path | None, Option(metavar="DIR", help="Photos of other things, to tune against.")
    ] = None,
    per_class: Annotated[
        bool, Option("--per-class", help="Even out the reject rate between classes.")
    ] = False,
    reject_rate: Annotated[
        float, Option(help="The share of in-distribution photos to reject.")
    ] = DEFAULT_REJECT_RATE,
    confidence: Annotated[
        float | None, Option(help="Keep under the reject rate with this probability.")
    ] = None,
    calibration: Annotated[
        Path | None, Option(metavar="DIR", help="Photos that set γ, in place of a val split.")
    ] = None,
    device: Annotated[Device, Option(help="auto uses a GPU if there is one.")] = "auto",
    exact: Annotated[
        bool, Option("--exact", help="Take no lossy step for speed, such as int8.")
    ] = False,
    cache: Annotated[
        bool, Option(help="Keep features in ~/.cache/oodguard, for the next fit.")
    ] = True,
    half: Annotated[bool, Option("--half", help="Store the weights in half precision.")] = False,
    serving_only: Annotated[
        bool, Option("--serving-only", help="Leave out what attacks and add-class need.")
    ] = False,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace an existing bundle.")] = False,
    seed: Annotated[int, Option(min=0, help="Decides the calibration split.")] = 0,
    classifier: Annotated[str | None, _own("An ONNX file, timm:NAME or torchvision:NAME.")] = None,
    weights: Annotated[Path | None, _own("A state dict for the named architecture.")] = None,
    classes: Annotated[
        str | None, _own("Its class order: a,b,c or a file. Else the folders, sorted.")
    ] = None,
    layers: Annotated[
        str | None, _own("Modules or ONNX tensors a,b,c, the final features last. Else found.")
    ] = None,
    mean: Annotated[str | None, _own("One number or three. Else its published ones.")] = None,
    std: Annotated[str | None, _own("Likewise.")] = None,
    pixel_max: Annotated[
        float | None, _own("What white is, before mean and std: 1 or 255.", min=1)
    ] = None,
    bgr: Annotated[bool, _own("It takes blue first.", "--bgr")] = False,
    crop: Annotated[
        float | None, _own("The share of the shorter side to keep, as 0.875; 0 stretches.")
    ] = None,
    interpolation: Annotated[Interpolation | None, _own("How it was resized.")] = None,
    expected_accuracy: Annotated[
        float | None, _own("Its known accuracy, to check the settings against.")
    ] = None,
) -> None:
    """Guard a pretrained backbone, or your own classifier, on a folder of photos."""
    options = dict(locals())
    options |= {
        "layers": layers.split(",") if layers else None,
        "mean": _numbers("mean", mean),
        "std": _numbers("std", std),
    }
    from oodguard_training.fitting.job import fit as run

    for line in run(options.pop("classifier"), **options).lines():
        print(printable(line))


def _numbers(name: str, text: str | None) -> tuple[float, ...] | None:
    try:
        return None if text is None else tuple(map(float, text.split(",")))
    except ValueError:
        raise UsageError(f"--{name} takes numbers with commas, such as 0.5,0.4,0.3.") from None
