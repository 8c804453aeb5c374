from pathlib import Path
from typing import Annotated

from typer import Argument, echo

from partywall.cli.options import PolicyFile


def backup(
    policy: PolicyFile,
    file: Annotated[Path, Argument(help="Where to write the copy. It must not exist.")],
) -> None:
    """Copy the SQLite store, even while a gateway is using it."""
    import uvloop

    from partywall.gateway.store.backup import back_up
    from partywall.policy.loading import load_policy

    accounts = uvloop.run(back_up(load_policy(policy), file))
    echo(f"Wrote {file}, with {accounts} account{'s' * (accounts != 1)}. It holds the store's secret: keep it private.")
