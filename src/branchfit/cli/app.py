"""The commands."""

import sys
from typing import Annotated

import typer

from branchfit.cli.commands import (
    cache,
    cluster,
    compare,
    drift,
    explain,
    export,
    fit,
    import_fastai,
    label,
    predict,
    push,
    serve,
    sweep,
    update,
)
from branchfit.cli.mistakes import one_line_errors
from branchfit.cli.options import PASS_THROUGH
from branchfit.console import log

app = typer.Typer(
    help="Text classification from few labels, in any language.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"branchfit {version('branchfit')}")
        raise typer.Exit


@app.callback()
def _before_any_command(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    pass


app.add_typer(fit.commands)
app.add_typer(label.commands)


@app.command(context_settings=PASS_THROUGH, add_help_option=False)
def train(context: typer.Context) -> None:
    """Run a stage. Takes key=value settings, such as stage=classifier."""
    from branchfit.cli.train import main as hydra_program

    hydra_program(context.args)


@app.command(context_settings=PASS_THROUGH)
def prepare(context: typer.Context) -> None:
    """Download, check and tokenise a run's data, for nodes with no network. Takes train's settings."""
    from branchfit.settings.compose import compose_settings
    from branchfit.training.launch import prepare as prepare_run

    log.info(f"Ready to train in {prepare_run(compose_settings(context.args)).folder.path}")


app.add_typer(predict.commands)
app.add_typer(explain.commands)
app.add_typer(update.commands)
app.add_typer(drift.commands)
app.add_typer(serve.commands)
app.add_typer(export.commands)
app.add_typer(push.commands)
app.add_typer(cache.commands)
app.add_typer(compare.commands)
app.add_typer(sweep.commands)
app.add_typer(cluster.commands)
app.add_typer(import_fastai.commands)


def main() -> None:
    with one_line_errors():
        try:
            sys.exit(app(prog_name="branchfit", standalone_mode=False))
        except typer.TyperException as error:
            if not sys.argv[1:]:
                print(error.format_message())
                sys.exit(0)
            log.error(f"{error.format_message()} See branchfit --help")
            sys.exit(2)
