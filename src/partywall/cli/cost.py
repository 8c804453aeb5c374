from pathlib import Path
from typing import Annotated

from typer import Option

from partywall.cli.options import Authorized, PolicyFile, fraction, positive
from partywall.errors import UserError

_SECONDS_WITHOUT_A_TRACE = 30


def cost(
    policy: PolicyFile,
    trace: Annotated[
        list[str] | None,
        Option(
            metavar="[TENANT=]FILE", help="Requests to replay, dealt among the tenants unless named. May be repeated."
        ),
    ] = None,
    columns: Annotated[
        str | None, Option(help="The trace's own names, such as time=at,prompt=usage.in,conversation=thread.")
    ] = None,
    time_unit: Annotated[str | None, Option(metavar="s|ms|ns", help="Of the trace's times. [default: found]")] = None,
    write: Annotated[bool, Option("--write", help="Put the proposed shares and memory into the policy.")] = False,
    simulate: Annotated[
        str | None, Option(metavar="MODEL", help="With a trace: use no engine, but h100-8b or calibrated.")
    ] = None,
    replicas: Annotated[
        int, Option(min=1, max=1000, help="With --simulate: compare the ways to lay the tenants out over so many.")
    ] = 1,
    controls: Annotated[str | None, Option(help="Which to try. [default: all that apply]")] = None,
    load: Annotated[
        list[float] | None, Option(min=0.001, max=1000, help="Times the trace. May be repeated. [default: 1]")
    ] = None,
    timely_first_ms: Annotated[float, Option(callback=positive, help="A timely reply starts within this...")] = 2000,
    timely_prompt_token_ms: Annotated[float, Option(min=0, help="...and this for each prompt token...")] = 0.25,
    timely_token_ms: Annotated[float, Option(callback=positive, help="...and goes on at this a token.")] = 50,
    seconds: Annotated[
        float | None, Option(callback=positive, help="The length of each run. [default: the whole trace, or 30]")
    ] = None,
    prompt_tokens: Annotated[int, Option(callback=positive, help="Without a trace.")] = 128,
    output_tokens: Annotated[int, Option(callback=positive, help="Without a trace.")] = 32,
    max_trials: Annotated[int, Option(callback=positive, help="Without a trace: for each batching audit.")] = 600,
    resolution: Annotated[float, Option(callback=fraction, help="Without a trace.")] = 0.35,
    out: Path = Path("partywall-report"),
    authorized: Authorized = False,
) -> None:
    """Show what each control costs the policy's tenants: on their own traffic, or with every lane busy.

    Unless it simulates, it starts gateways of its own on one backend of the policy, and takes the whole engine: stop
    the real gateway first.
    """
    import uvloop
    from rich.console import Console

    from partywall.cost.generated import USUAL_CONTROLS, CostSettings, study_costs
    from partywall.cost.sizing import write_sizing
    from partywall.cost.timeliness import LatencyGoals
    from partywall.cost.trace_cost import TraceSettings, study_traces
    from partywall.cost.trace_report import publish, why_not_to_write
    from partywall.cost.traces import parse_layout
    from partywall.report.terminal import say

    names = None if controls is None else tuple(controls.replace(",", " ").split())
    if not trace:
        if simulate or load or columns or time_unit or write or replicas > 1:
            raise UserError(
                "--simulate and --load need a --trace, as do --replicas, --columns, --time-unit and --write"
            )
        length, tried = seconds or _SECONDS_WITHOUT_A_TRACE, USUAL_CONTROLS if names is None else names
        settings = CostSettings(tried, length, prompt_tokens, output_tokens, max_trials, resolution)
        uvloop.run(study_costs(policy, settings, out, authorized))
        return
    console = Console()
    limits = LatencyGoals(timely_first_ms / 1000, timely_prompt_token_ms / 1000, timely_token_ms / 1000)
    asked = TraceSettings(tuple(trace), names, simulate, limits, tuple(load or [1.0]), seconds, replicas)
    out.mkdir(parents=True, exist_ok=True)
    layout = parse_layout(columns, time_unit)
    study = study_traces(policy, asked, layout, authorized, lambda text: say(console, text, "dim"))
    publish(console, study, out)
    if write and study.fleet and not study.sizing:
        say(console, "That layout has no shares, so nothing was written.")
    elif write and (problem := why_not_to_write(study)):
        raise UserError(f"nothing was written: {problem}")
    elif write:
        write_sizing(policy, study.sizing)
        say(console, f"Written to {policy}.")
