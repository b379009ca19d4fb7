"""The `oodguard` command. Further commands come from the `oodguard.commands` entry points."""

import io
import os
import sys
from importlib.metadata import entry_points, version
from typing import Annotated, NoReturn

import typer

from oodguard.cli.predict import predict
from oodguard.cli.recalibrate import recalibrate
from oodguard.cli.serve import serve
from oodguard.cli.swap import swap
from oodguard.cli.teach import lessons, teach
from oodguard.errors import OodguardError, UsageError
from oodguard.text import printable

TRAINING_PACKAGES = frozenset(
    {"jinja2", "matplotlib", "onnx", "onnxscript", "sklearn", "timm", "torch", "torchvision"}
)


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A console in a legacy code page must not turn a class name into a crash.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        _run()
    except OodguardError as error:
        _fail(str(error), 2 if isinstance(error, UsageError) else 1)
    except BrokenPipeError:  # The reader, such as `head`, has all that it wants.
        sys.exit(1)
    except OSError as error:
        place = f"{error.filename}: " if error.filename else "Input or output failed: "
        _fail(f"{place}{error.strerror or error}.", 1)
    except ModuleNotFoundError as error:
        if error.name not in TRAINING_PACKAGES:
            raise
        _fail(
            f"This command needs the extra `train` ({error.name} is missing). "
            "In the checkout, run `make install EXTRAS=train` or `pip install '.[train]'`.",
            2,
        )


def _run() -> None:
    try:
        _build_app()()
    finally:
        try:
            print(end="", flush=True)
        except OSError:
            # Drop what cannot be written, or Python would try again as it exits.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            raise


def _build_app() -> typer.Typer:
    app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
    app.callback()(_root)
    own = (serve, predict, recalibrate, swap, teach, lessons)
    for command in own:
        app.command()(command)
    # Serving must not wait for another package's commands, or fail with them.
    if any(sys.argv[1:2] == [command.__name__] for command in own):
        return app
    for entry in entry_points(group="oodguard.commands"):
        command = entry.load()
        app.command(entry.name, cls=getattr(command, "command_class", None))(command)
    return app


def _show_version(asked: bool) -> None:
    if asked:
        print(f"oodguard {version('oodguard')}")
        raise typer.Exit


def _root(
    _: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version.")
    ] = False,
) -> None:
    """Serve an image classifier that can say "I don't know"."""


def _fail(message: str, status: int) -> NoReturn:
    print(f"Error: {printable(message)}", file=sys.stderr)
    sys.exit(status)
