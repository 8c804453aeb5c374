from pathlib import Path
from typing import Annotated

from typer import Option

from partywall.cli.options import PolicyFile


def check(
    policy: PolicyFile,
    tenant: Annotated[str | None, Option(help="Show only this tenant.")] = None,
    running: Annotated[
        Path | None, Option(help="The policy in force now: say whether a reload can replace it.")
    ] = None,
) -> None:
    """Validate a policy, and say for each tenant what is closed, bounded or open. Contacts no engine."""
    from rich.console import Console

    from partywall.policy.loading import load_policy
    from partywall.report.policy import print_assessment, print_restart_advice

    console, plan = Console(), load_policy(policy)
    print_assessment(console, plan, tenant)
    print_restart_advice(console, plan, load_policy(running) if running else None)
