from typing import Annotated

from typer import Option

from partywall.cli.options import PolicyFile


def check(policy: PolicyFile, tenant: Annotated[str | None, Option(help="Show only this tenant.")] = None) -> None:
    """Validate a policy, and say for each tenant what is closed, bounded or open. Contacts no engine."""
    from rich.console import Console

    from partywall.policy.loading import load_policy
    from partywall.report.policy import print_assessment

    print_assessment(Console(), load_policy(policy), tenant)
