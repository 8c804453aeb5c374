"""The command line. Commands import what they need when they run, so that `--help` is quick."""

import sys
import traceback
from typing import Annotated

import typer

from partywall import __version__
from partywall.cli import (
    analyze,
    audit,
    backup,
    budget,
    calibrate,
    check,
    compare,
    cost,
    demo,
    init,
    schema,
    serve,
    status,
)
from partywall.cli.keys import keys
from partywall.errors import UserError

app = typer.Typer(no_args_is_help=True, add_completion=False, rich_markup_mode=None, pretty_exceptions_enable=False)
for module in (demo, audit, analyze, compare, init, check, serve, status, calibrate, cost, budget, backup, schema):
    app.command()(getattr(module, module.__name__.rpartition(".")[2]))
app.add_typer(keys, name="keys")


def _print_version(wanted: bool) -> None:
    if wanted:
        typer.echo(__version__)
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Measure, partition, mask and meter the timing channels between tenants of an LLM server."""


def main() -> None:
    try:
        app(prog_name="partywall")
    except (UserError, OSError) as error:
        typer.echo("error: " + "".join(c if c.isprintable() or c == "\n" else " " for c in str(error)), err=True)
        sys.exit(2)
    except Exception:
        # Status 1 means "leak", so a crash must not end with it.
        traceback.print_exc()
        sys.exit(2)
