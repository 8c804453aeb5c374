from pathlib import Path
from typing import Annotated

import typer
from typer import Option


def init(
    urls: Annotated[
        list[str],
        typer.Argument(
            metavar="URL...",
            help="The engines. Of several, the last is kept for the sensitive tenants. "
            "Their key, if any, is in PARTYWALL_ENGINE_KEY.",
        ),
    ],
    out: Annotated[Path, Option(help="Never overwritten.")] = Path("policy.yaml"),
    tenant: Annotated[list[str] | None, Option(help="May be repeated. [default: alpha, beta]")] = None,
    sensitive: Annotated[list[str] | None, Option(help="A tenant to protect from the rest. May be repeated.")] = None,
    shares: Annotated[
        bool, Option("--shares", help="On vLLM: give each sensitive tenant a part of the engine.")
    ] = False,
    engine: Annotated[str | None, Option(help="The engine that the server behaves as. [default: detected]")] = None,
    speculation: Annotated[
        str | None, Option(metavar="none|private|shared_pool", help="Whose drafts it uses. [default: detected]")
    ] = None,
    secret_prefix: Annotated[
        bool, Option("--secret-prefix", help="Where the engine has no partition, start each prompt with a secret.")
    ] = False,
) -> None:
    """Detect the engine, and write a starter policy with a key for each tenant."""
    import uvloop

    from partywall.calibrate.starter import write_starter
    from partywall.gateway.engine.adapters import ADAPTERS

    tenants = tenant or ["alpha", "beta"]
    starter = write_starter(urls, out, tenants, sensitive or [], secret_prefix, shares, engine, speculation)
    engine, keys, advice = uvloop.run(starter)
    typer.echo(f"Found {engine}, and wrote {out}. It holds only digests of these keys, so save them now:")
    for name, key in keys.items():
        typer.echo(f"  {name}: {key}")
    for line in advice:
        typer.echo(line)
    first = f"partywall calibrate {out} --write, " if shares else ""
    typer.echo(f"Next: {first}partywall check {out}, then partywall serve {out}")
    typer.echo(f"If the gateway does not become ready, {ADAPTERS[engine].advice}.")
