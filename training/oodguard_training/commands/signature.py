"""A job's declared options as Typer's."""

import inspect
from collections.abc import Callable
from dataclasses import fields
from pathlib import Path
from typing import Annotated, Any

import typer

from oodguard_training.options import Folder, flag_of, keyword_parameters

Command = Callable[..., None]
Output = Annotated[Path, typer.Option("--output", "-o", help="The new bundle's folder.")]

COMMAND_LINE_TYPES: dict[Any, Any] = {
    Folder | None: Path | None,
    tuple[Path, ...]: list[Path] | None,
}


def with_options(config: Any) -> Callable[[Command], Command]:
    """Let a command's `**options` stand for the fields of the dataclass `config`."""
    declarations = {each.name: each.metadata["option"] for each in fields(config) if each.metadata}

    def for_typer(parameter: inspect.Parameter) -> inspect.Parameter:
        declared, default = declarations[parameter.name], parameter.default
        kind = COMMAND_LINE_TYPES.get(parameter.annotation, parameter.annotation)
        if declared.parse:
            kind, default = str | None, default and ",".join(map(str, default))
        flags = declared.flags or (flag_of(parameter.name) if default is False else None)
        shown = typer.Option(
            *filter(None, [flags]),
            help=declared.help,
            rich_help_panel=declared.panel,
            metavar=declared.metavar,
        )
        return parameter.replace(annotation=Annotated[kind, shown], default=default)

    def decorate(command: Command) -> Command:
        *own, _ = inspect.signature(command).parameters.values()
        parameters = [*own, *map(for_typer, keyword_parameters(config))]
        command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        command.__annotations__ = {each.name: each.annotation for each in parameters}
        return command

    return decorate
