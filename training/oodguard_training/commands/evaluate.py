"""The command `oodguard evaluate`."""

import os
from pathlib import Path
from typing import Annotated, Any

from rich.console import Console
from typer import Argument, Option
from typer.core import TyperCommand

from oodguard.errors import UsageError
from oodguard.options import Device
from oodguard_training.commands.importing import lasting_imports
from oodguard_training.commands.signature import with_options
from oodguard_training.evaluate.config import EvalConfig, Family

LIST_OPTIONS = ("--ood", "--family", "--apart")
# Wide enough that no row wraps when the tables go to a file or a pipe.
PIPED_WIDTH = 140


@with_options(EvalConfig)
def evaluate(
    bundle: Annotated[str, Argument(help="A bundle's folder, or a shipped bundle's name.")],
    id_folder: Annotated[
        Path, Option("--id", metavar="DIR", help="Held-out ID photos, as class/image.")
    ],
    ood: Annotated[
        list[Path] | None, Option(metavar="DIR...", help="Folders of OOD images.")
    ] = None,
    against: Annotated[
        str | None,
        Option(metavar="BUNDLE", help="Compare with this bundle, on the same clean photos."),
    ] = None,
    examples: Annotated[
        Path | None,
        Option(metavar="DIR", help="The training photos, to show the nearest in the report."),
    ] = None,
    family: Annotated[
        list[str] | None,
        Option(metavar="NAME...", help=f"{', '.join(Family)}; or all, for all but the last two."),
    ] = None,
    reference: Annotated[
        Path | None,
        Option(metavar="DIR", help="Training photos for adversarial; else half of --id."),
    ] = None,
    apart: Annotated[
        list[str] | None, Option(metavar="NAME...", help="OOD sets to leave out of the mean.")
    ] = None,
    json: Annotated[Path | None, Option(metavar="FILE", help="Write the figures here.")] = None,
    report: Annotated[
        Path | None, Option(metavar="FILE", help="The HTML report; else NAME-evaluation.html.")
    ] = None,
    strong: Annotated[bool, Option(help="Run strong beside any other robustness family.")] = True,
    skip_unusable: Annotated[
        bool, Option("--skip-unusable", help="Leave out unreadable and fitted-on photos.")
    ] = False,
    device: Annotated[Device, Option(help="Where the graph and the attacks run.")] = "auto",
    batch_size: Annotated[int | None, Option(help="Images attacked at once.")] = None,
    **options: Any,
) -> None:
    """Measure how many OOD images a bundle accepts: clean, corrupted and under attack."""
    config = EvalConfig(**options)
    report = report or Path(f"{Path(bundle).resolve().name}-evaluation.html")
    for output in filter(None, (json, report)):
        _check_writable(output)

    with lasting_imports():
        from oodguard_training.evaluate.comparison_tables import comparison_tables, listed_photos
        from oodguard_training.evaluate.report import write_evaluation_report
        from oodguard_training.evaluate.run import evaluate as run
        from oodguard_training.evaluate.tables import print_evaluation
        from oodguard_training.progress import say

    evaluation = run(
        bundle,
        id_folder,
        ood or [],
        family or (),
        config,
        against=against,
        examples=examples,
        reference=reference,
        apart=apart or (),
        add_strong=strong,
        skip_unusable=skip_unusable,
        device=device,
        batch_size=batch_size,
    )
    if json:
        json.write_text(evaluation.to_json(), encoding="utf-8")
    console = Console()
    if not console.is_terminal:
        console.width = PIPED_WIDTH
    print_evaluation(evaluation, console, comparison_tables(evaluation) + listed_photos(evaluation))
    write_evaluation_report(evaluation, report)
    say(f"Report: {report}")


class _ListOptionsCommand(TyperCommand):
    """Reads `--ood a b` as `--ood a --ood b`, since the parser has no options of open length."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        spelt_out: list[str] = []
        option = ""
        for word in args:
            if word.startswith("-"):
                option = word.partition("=")[0]
            elif option in LIST_OPTIONS and spelt_out[-1] != option:
                spelt_out.append(option)
            spelt_out.append(word)
        return super().parse_args(ctx, spelt_out)


evaluate.command_class = _ListOptionsCommand  # type: ignore[attr-defined]


def _check_writable(path: Path) -> None:
    """An evaluation can take hours, so a bad output path must fail before it starts."""
    target = path if path.exists() else path.parent
    if path.is_dir() or not (path.parent.is_dir() and os.access(target, os.W_OK)):
        raise UsageError(f"{path} cannot be written: name a file in a writable folder.")
