from typing import Annotated

from typer import Option, echo

from partywall.cli.options import PolicyFile


def status(
    policy: PolicyFile,
    admin_host: Annotated[str, Option(help="As given to `partywall serve`.")] = "127.0.0.1",
    admin_port: Annotated[int, Option(min=1, max=65535, help="As given to `partywall serve`.")] = 9400,
    as_json: Annotated[bool, Option("--json", help="Print one object.")] = False,
) -> None:
    """Show a running gateway's replicas, shares and stalls, and the budgets nearest their limits."""
    import msgspec
    import uvloop
    from rich.console import Console

    from partywall.policy.loading import load_policy
    from partywall.report.status import ask_for_status, print_status

    declared = [backend.name for backend in load_policy(policy).backends]
    host = f"[{admin_host}]" if ":" in admin_host else admin_host
    found = uvloop.run(ask_for_status(f"http://{host}:{admin_port}"))
    if as_json:
        echo(msgspec.json.encode(found))
    else:
        print_status(Console(), found, declared)
