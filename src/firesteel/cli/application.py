"""What all commands have in common: the help page and `--version`."""

from typing import Annotated

import typer

import firesteel


def application() -> typer.Typer:
    return typer.Typer(
        callback=_root,
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode="markdown",
        context_settings={"help_option_names": ["-h", "--help"]},
    )


def _show_version(is_asked: bool) -> None:
    if is_asked:
        print(f"firesteel {firesteel.__version__}")
        raise typer.Exit


def _root(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, is_eager=True, help="Print the version."),
    ] = False,
) -> None:
    """Compile a trained model into one engine file, and run it."""
