from pathlib import Path
from typing import Annotated

import typer
from typer import Option


def init(
    url: Annotated[str, typer.Argument(metavar="URL", help="The engine. Its key, if any, is in PARTYWALL_ENGINE_KEY.")],
    out: Annotated[Path, Option(help="Never overwritten.")] = Path("policy.yaml"),
    tenant: Annotated[list[str] | None, Option(help="May be repeated. [default: alpha, beta]")] = None,
    secret_prefix: Annotated[
        bool, Option("--secret-prefix", help="Where the engine has no partition, start each prompt with a secret.")
    ] = False,
) -> None:
    """Detect the engine, and write a starter policy with a key for each tenant."""
    import uvloop

    from partywall.gateway.engine.adapters import ADAPTERS
    from partywall.tools.starter import write_starter

    engine, keys = uvloop.run(write_starter(url, out, tenant or ["alpha", "beta"], secret_prefix))
    typer.echo(f"Found {engine}, and wrote {out}. It holds only digests of these keys, so save them now:")
    for name, key in keys.items():
        typer.echo(f"  {name}: {key}")
    typer.echo(f"Next: partywall check {out}, then partywall serve {out}")
    typer.echo(f"If the gateway does not become ready, {ADAPTERS[engine].advice}.")
