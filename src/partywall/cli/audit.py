from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from partywall.cli.options import Authorized, Rate, fraction, positive


def audit(
    url: Annotated[str, typer.Argument(metavar="URL", help="The base URL that clients use.")],
    model: Annotated[str | None, Option(help="Audit only this model. [default: all that are listed]")] = None,
    channels: Annotated[
        str,
        Option(
            help="Any of cache, grammar, batching, arrival, numerics, ordering, speculation, token-length, "
            "draft-pool, priority (fills the queue) and eviction (flushes caches), or one shape, as in cache/system."
        ),
    ] = "cache,batching,arrival,numerics",
    alpha: Annotated[float, Option(callback=fraction, help="The chance of a false alarm in the whole run.")] = 0.001,
    max_trials: Annotated[
        int | None, Option(callback=positive, help="Per experiment. [default: enough for the resolution]")
    ] = None,
    prompt_tokens: Annotated[
        int | None, Option(callback=positive, help="The canary's size. [default: found by trying]")
    ] = None,
    resolution: Annotated[
        float, Option(callback=fraction, help="Bits a query that 'none detected' must rule out.")
    ] = 0.15,
    expect_no_reuse: Annotated[
        bool, Option("--expect-no-reuse", help="Cache reuse is off or masked on purpose.")
    ] = False,
    out: Annotated[Path, Option(help="The folder for the report. An earlier run there is kept.")] = Path(
        "partywall-report"
    ),
    authorized: Authorized = False,
    routes: Annotated[
        str,
        Option(
            help="Any of chat, completions, responses, messages, embeddings and rerank, or PLANT:PROBE to cross two."
        ),
    ] = "chat",
    stream: Annotated[bool, Option(help="Ask for streamed replies.")] = True,
    output_tokens: Annotated[int, Option(callback=positive, help="The length of a probe's reply.")] = 8,
    max_seconds: Annotated[float, Option(callback=positive, help="Per experiment, with its set-up.")] = 3600,
    total_seconds: Annotated[float | None, Option(callback=positive, help="A cap on the whole run.")] = None,
    timeout: Annotated[float, Option(callback=positive, help="Seconds for one request.")] = 120,
    ca_file: Annotated[Path | None, Option(help="Trust this private CA.")] = None,
    header: Annotated[list[str] | None, Option(help="'Name: value', sent with every key. May be repeated.")] = None,
    max_replicas: Annotated[int, Option(min=1, max=256, help="The most replicas and ranks behind the URL.")] = 16,
    prober_url: Annotated[str | None, Option(help="Send the prober to another replica.")] = None,
    load: Annotated[
        int, Option(min=0, max=256, help="Background requests to keep in flight, on the prober's key.")
    ] = 0,
    sham: Annotated[bool, Option("--sham", help="The victim talks to a local sink: tests this machine.")] = False,
    surface: Annotated[bool, Option(help="Look for open routes and echoed canaries.")] = True,
    screens: Annotated[bool, Option(help="Also try every route, model and feature, briefly.")] = True,
    sizing: Annotated[bool, Option(help="Measure a leak again, with a secret of 16 levels.")] = True,
    burst: Annotated[int, Option(min=2, max=1024, help="Requests that fill the queue, for priority.")] = 16,
    flood_tokens: Annotated[int, Option(callback=positive, help="The most a trial sends, for eviction.")] = 20_000,
    rate: Rate = None,
    secret_bits: Annotated[float, Option(callback=positive, help="The secret's size, for the exposure figures.")] = 32,
    budget_bits: Annotated[float, Option(callback=positive, help="The budget that the suggested quota keeps.")] = 64,
) -> None:
    """Measure what one tenant can learn about another, in bits per query.

    Keys come from PARTYWALL_VICTIM_KEY and PARTYWALL_PROBER_KEY. Exits with 0 (none detected), 1 (leak),
    2 (could not run) or 3 (inconclusive).
    """
    from partywall.audit.settings import Settings, trials_to_rule_out
    from partywall.audit.target.identities import identities_from_environment
    from partywall.report.running import audit_and_report

    settings = Settings(
        channels=tuple(channels.replace(",", " ").split()),
        routes=tuple(routes.replace(",", " ").split()) or ("chat",),
        model=model,
        alpha=alpha,
        resolution=resolution,
        max_trials=max_trials or max(1000, 3 * trials_to_rule_out(resolution)),
        max_seconds=max_seconds,
        total_seconds=total_seconds,
        timeout=timeout,
        prompt_tokens=prompt_tokens,
        output_tokens=output_tokens,
        stream=stream,
        expect_no_reuse=expect_no_reuse,
        flood_tokens=flood_tokens,
        burst=burst,
        load=load,
        sham=sham,
        surface=surface,
        query_rate=rate,
        secret_bits=secret_bits,
        budget_bits=budget_bits,
        max_replicas=max_replicas,
        screens=screens,
        sizing=sizing,
    )
    identities = identities_from_environment(url, prober_url, header or [], ca_file, authorized)
    raise typer.Exit(audit_and_report(identities, settings, out))
