from typing import Annotated

from typer import Argument, Option, echo

from partywall.cli.options import PolicyFile
from partywall.errors import UserError


def budget(
    policy: PolicyFile,
    name: Annotated[str | None, Argument(help="A tenant, or a backend with windows.")] = None,
    reset: Annotated[
        bool, Option("--reset", help="Start a new period for NAME. What it learned stays learned.")
    ] = False,
    as_json: Annotated[bool, Option("--json", help="Print a list of objects.")] = False,
) -> None:
    """Show quotas and leakage budgets as the store has them, nearest to the limit first."""
    import msgspec
    import uvloop
    from rich.console import Console

    from partywall.gateway.quota.statement import statement
    from partywall.policy.loading import load_policy
    from partywall.report.policy import print_statement

    if reset and not name:
        raise UserError("--reset needs the name of a tenant or a backend")
    entries = uvloop.run(statement(load_policy(policy), name, reset))
    if as_json:
        echo(msgspec.json.encode(entries))
    else:
        print_statement(Console(), entries)
