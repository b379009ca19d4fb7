"""`oodguard evaluate`."""

import os
from dataclasses import asdict
from json import dumps, loads
from pathlib import Path
from typing import Annotated, Any

from rich.console import Console
from typer import Argument, Option
from typer.core import TyperCommand

from oodguard.errors import UsageError
from oodguard.options import Device
from oodguard_training.evaluation.effort import Effort, Family

EFFORT = "Effort"
ADVERSARIAL = "adversarial"
LIST_OPTIONS = ("--ood", "--family", "--apart")
# Wide enough that no row wraps when the tables go to a file or a pipe.
PIPED_WIDTH = 140


def evaluate(
    bundle: Annotated[str, Argument(help="A bundle's folder, or a shipped bundle's name.")],
    id_folder: Annotated[
        Path, Option("--id", metavar="DIR", help="Held-out ID photos, as class/image.")
    ],
    ood: Annotated[
        list[Path] | None, Option(metavar="DIR...", help="Folders of OOD images.")
    ] = None,
    family: Annotated[
        list[str] | None,
        Option(metavar="NAME...", help=f"{', '.join(Family)} or all; and {ADVERSARIAL}."),
    ] = None,
    reference: Annotated[
        Path | None,
        Option(metavar="DIR", help=f"Training photos for {ADVERSARIAL}; else half of --id."),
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
    limit: Annotated[
        int | None, Option(help="Images drawn from each folder; else all.", rich_help_panel=EFFORT)
    ] = Effort.limit,
    attack_limit: Annotated[
        int, Option(help="How many of those are corrupted and attacked.", rich_help_panel=EFFORT)
    ] = Effort.attack_limit,
    radii: Annotated[
        str, Option(help="The radii of strong, in 1/255 levels.", rich_help_panel=EFFORT)
    ] = ",".join(map(str, Effort.radii)),
    steps: Annotated[
        int, Option(help="Gradient steps in each long attack of strong.", rich_help_panel=EFFORT)
    ] = Effort.steps,
    restarts: Annotated[
        int, Option(help="APGD runs from random starts.", rich_help_panel=EFFORT)
    ] = Effort.restarts,
    queries: Annotated[
        int, Option(help="Queries of the gradient-free attack.", rich_help_panel=EFFORT)
    ] = Effort.queries,
    exhaustive: Annotated[
        bool,
        Option("--exhaustive", help="Keep attacking misjudged images.", rich_help_panel=EFFORT),
    ] = Effort.exhaustive,
    seed: Annotated[
        int, Option(help="Seeds the samples and the attacks.", rich_help_panel=EFFORT)
    ] = Effort.seed,
) -> None:
    """Measure how many OOD images a bundle accepts: clean, corrupted and under attack."""
    effort = Effort(
        limit, attack_limit, _parse_radii(radii), steps, restarts, queries, exhaustive, seed
    )
    report = report or Path(f"{Path(bundle).resolve().name}-evaluation.html")
    for output in filter(None, (json, report)):
        _check_writable(output)

    families = [name for name in family or () if name != ADVERSARIAL]
    adversarial = ADVERSARIAL in (family or ())
    if not ood and (families or not adversarial):
        raise UsageError(f"Give one or more OOD folders with --ood; only {ADVERSARIAL} needs none.")

    from oodguard.bundle import Bundle
    from oodguard_training.evaluate import evaluate as run
    from oodguard_training.evaluation.report import write_evaluation_report
    from oodguard_training.evaluation.tables import print_evaluation, print_table
    from oodguard_training.progress import say
    from oodguard_training.restore import restore_guard

    console = Console()
    if not console.is_terminal:
        console.width = PIPED_WIDTH
    figures: dict[str, Any] = {"effort": asdict(effort)}
    further = []
    if adversarial:
        from oodguard_training.evaluation.adversarial import adversarial_table, evaluate_adversarial

        opened = Bundle.open(bundle)
        guard, spec, classes = restore_guard(opened), opened.manifest.input, opened.manifest.classes
        rows = evaluate_adversarial(guard, spec, classes, id_folder, reference, effort, device)
        further.append(adversarial_table(rows))
        print_table(further[0], console)
        figures[ADVERSARIAL] = [asdict(row) for row in rows]
    if ood:
        evaluation = run(
            bundle,
            id_folder,
            ood,
            families,
            effort,
            apart=apart or (),
            add_strong=strong,
            skip_unusable=skip_unusable,
            device=device,
            batch_size=batch_size,
        )
        figures |= loads(evaluation.to_json())
    if json:
        json.write_text(dumps(figures, indent=2) + "\n", encoding="utf-8")
    if ood:
        print_evaluation(evaluation, console)
        write_evaluation_report(evaluation, report, further)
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


def _parse_radii(text: str) -> tuple[int, ...]:
    try:
        return tuple(sorted({int(word) for word in text.split(",")}))
    except ValueError:
        raise UsageError(f"--radii takes whole 1/255 levels, such as 2,8, not {text}.") from None


def _check_writable(path: Path) -> None:
    """An evaluation can take hours, so a bad output path must fail before it starts."""
    target = path if path.exists() else path.parent
    if path.is_dir() or not (path.parent.is_dir() and os.access(target, os.W_OK)):
        raise UsageError(f"{path} cannot be written: name a file in a writable folder.")
