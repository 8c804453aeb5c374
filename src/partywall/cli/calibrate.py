from typing import Annotated

import typer
from typer import Option

from partywall.cli.options import Authorized, PolicyFile, fraction, positive
from partywall.errors import UserError


def calibrate(
    policy: PolicyFile,
    miss_rate: Annotated[float, Option(callback=fraction, help="The share of replies that may slip.")] = 0.005,
    requests: Annotated[int, Option(callback=positive, help="Per backend with deadlines.")] = 600,
    max_seconds: Annotated[
        float | None, Option(callback=positive, help="Per backend. [default: 100 with shares, or else 600]")
    ] = None,
    dense: Annotated[
        bool, Option("--dense/--prose", help="Prompts with a token a byte, as a hostile tenant would send, or prose.")
    ] = True,
    tick_ms: Annotated[
        float | None, Option(min=1, help="For shares: give every step this length, whatever the pool's work.")
    ] = None,
    write: Annotated[bool, Option("--write", help="Put the result into the policy, keeping its comments.")] = False,
    force: Annotated[bool, Option("--force", help="Write the result even if it is of no use.")] = False,
    authorized: Authorized = False,
) -> None:
    """Load each protected backend to its worst case, and propose its ticks, or its deadlines and windows.

    It takes the whole engine and overwrites its slots: stop the gateway first.
    """
    import uvloop
    from rich.console import Console

    from partywall.calibrate.proposals import as_policy, calibrate_plan, write_into
    from partywall.policy.loading import load_policy
    from partywall.report.policy import print_proposals

    plan, tick = load_policy(policy), tick_ms / 1000 if tick_ms else None
    proposals = uvloop.run(calibrate_plan(plan, requests, max_seconds, miss_rate, dense, authorized, tick))
    # Printed first, so that a file that cannot be written loses no measurement.
    print_proposals(Console(), proposals, keys := as_policy(proposals), miss_rate)
    if write and not force and any(each.forecast.problem for each in proposals.values() if hasattr(each, "forecast")):
        raise UserError("the result was not written; calibrate again on an idle engine, or pass --force")
    if write:
        write_into(policy, keys)
        typer.echo(f"# Written to {policy}.")
