from typing import Annotated

from typer import Option

from partywall.cli.options import Authorized, PolicyFile, fraction, positive


def calibrate(
    policy: PolicyFile,
    miss_rate: Annotated[float, Option(callback=fraction, help="The share of replies that may slip.")] = 0.005,
    requests: Annotated[int, Option(callback=positive, help="Per backend.")] = 600,
    max_seconds: Annotated[float, Option(callback=positive, help="Per backend.")] = 600,
    dense: Annotated[
        bool, Option("--dense/--prose", help="Prompts with a token a byte, as a hostile tenant would send, or prose.")
    ] = True,
    authorized: Authorized = False,
) -> None:
    """Load each masked backend to the policy's worst case, and propose deadlines and windows.

    It takes the whole engine and overwrites its slots: stop the gateway first.
    """
    import uvloop
    from rich.console import Console

    from partywall.policy.loading import load_policy
    from partywall.report.policy import print_proposals
    from partywall.tools.calibration import calibrate_plan

    proposals = uvloop.run(calibrate_plan(load_policy(policy), requests, max_seconds, miss_rate, dense, authorized))
    print_proposals(Console(), proposals, miss_rate)
