from typing import Annotated

import typer
from typer import Argument, Option

from partywall.cli.options import PolicyFile

keys = typer.Typer(help="List, add and revoke tenants' keys. The policy keeps its comments.", no_args_is_help=True)
Tenant = Annotated[str, Argument(metavar="TENANT")]
_RELOAD = "It takes effect when the gateway gets SIGHUP."


@keys.command("list")
def list_keys(policy: PolicyFile) -> None:
    """Show each tenant's keys, by the start of their digests."""
    from rich.console import Console
    from rich.text import Text

    from partywall.policy.keys import describe_key
    from partywall.policy.loading import load_policy
    from partywall.report.terminal import table

    rows = table("tenant", "sensitive", "digest", "user")
    for name, each in (plan := load_policy(policy)).tenants.items():
        described = [(describe_key(key, plan.folder), key.user or "") for key in each.config.keys]
        for digest, user in described or [("no key", "")]:
            rows.add_row(*map(Text, (name, "yes" if each.sensitive else "no", digest, user)))
    Console().print(rows)


@keys.command()
def add(
    policy: PolicyFile,
    tenant: Tenant,
    user: Annotated[str | None, Option(help="For a cache per user.")] = None,
    new: Annotated[bool, Option("--new", help="Add the tenant, if the policy does not have it.")] = False,
    sensitive: Annotated[bool, Option("--sensitive", help="Add the tenant as a sensitive one.")] = False,
) -> None:
    """Print a new key, alone on standard output."""
    from partywall.policy.keys import add_key, digest_of

    key, is_new = add_key(policy, tenant, user, sensitive, new)
    typer.echo(key)
    whose = f"the new tenant {tenant}" if is_new else tenant
    typer.echo(f"Added the key with digest {digest_of(key)[:12]} to {whose}. {_RELOAD}", err=True)


@keys.command()
def revoke(
    policy: PolicyFile,
    tenant: Tenant,
    prefix: Annotated[str, Argument(metavar="DIGEST_PREFIX", help="The start of the key's `sha256`.")],
) -> None:
    """Take a key out of the policy. A tenant whose last key goes keeps its settings and its share."""
    from partywall.policy.keys import revoke_key

    typer.echo(f"Revoked; {tenant} has {revoke_key(policy, tenant, prefix)} left. {_RELOAD}", err=True)
