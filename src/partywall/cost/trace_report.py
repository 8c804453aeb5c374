"""What `cost --trace` prints and writes."""

from pathlib import Path

import msgspec
from rich.console import Console
from rich.text import Text

from partywall.cost.layouts import DEDICATED, EVERYWHERE, ON_A_FEW, PRIVATE
from partywall.cost.pricing import Priced, usual_loads
from partywall.cost.timeliness import ENOUGH, POOL, Figures, Run
from partywall.cost.trace_cost import Fleet, Study
from partywall.report.html import TEMPLATES
from partywall.report.terminal import say, table
from partywall.report.wording import duration, printable

_WIDTH, _HEIGHT = 400, 200


def publish(console: Console, study: Study, out: Path) -> None:
    document = {"format": 1, "simulated": study.settings.simulate, "capacity_kept": study.capacity_kept}
    (out / "cost.json").write_bytes(msgspec.json.encode(document | msgspec.to_builtins(study)))
    priced = [*study.controls, *filter(None, [study.proposal])]
    page = TEMPLATES.get_template("trace_cost.html").render(
        study=study,
        method=_method(study),
        verdicts=[_in_words(study, each) for each in priced],
        curves=_curves(study),
        advice=_advice(study),
        lines=_policy_lines(study),
        shown={each.control: _shown(study, each) for each in priced},
        pair=_pair,
        describe_load=lambda run: _load(study, run),
    )
    (out / "cost.html").write_bytes(page.encode(errors="replace"))

    say(console, _method(study), "bold")
    for note in study.notes:
        say(console, printable(note), "yellow")
    for each in priced:
        console.print()
        say(console, _in_words(study, each))
        grid = table("", "timely", "first token", "per token", "refused", "slips", "bits")
        for name, figures in _shown(study, each)[0].parties.items():
            times = _pair(figures.first_token), _pair(figures.per_token)
            grid.add_row(Text(name), f"{figures.timely:.0%}", *times, *_charges(figures))
        console.print(grid)
    say(
        console,
        f"The tables are at {_load(study, _shown(study, study.controls[0])[0])}; times are median / p99.",
        "dim",
    )
    for line in (*_advice(study), *_policy_lines(study)):
        console.print(Text(line), soft_wrap=True)
    say(console, f"Each tenant's figures, and the plot: {out / 'cost.html'}")


def _method(study: Study) -> str:
    settings, limits = study.settings, study.settings.limits
    engine = f"SIMULATED on the model {settings.simulate}" if settings.simulate else "Measured on the real engine"
    engine += f", as {settings.replicas} replicas" if study.fleet else ""
    return (
        f"{engine}, with {study.requests:,} requests. A reply is timely if it starts within "
        f"{duration(limits.first_token)} + {1000 * limits.per_prompt_token:g} ms a prompt token, and goes on at "
        f"{duration(limits.per_token)} a token. Capacity is the highest load at which {ENOUGH:.0%} of replies are "
        "timely, for each sensitive tenant and for the pool, which is all the other tenants together."
    )


def _shown(study: Study, priced: Priced) -> list[Run]:
    """Returns the runs at the loads that were asked for, and then those at the usual loads."""
    usual = usual_loads(study.controls[0].capacity)
    by_load = {run.load: run for run in priced.runs}
    return [by_load[load] for load in dict.fromkeys([*study.settings.loads, *usual]) if load in by_load]


def _load(study: Study, run: Run) -> str:
    unprotected = study.controls[0]
    is_known = unprotected.capacity and unprotected.is_limit
    part = f" ({run.load / unprotected.capacity:.0%} of the unprotected capacity)" if is_known else ""
    return f"{run.load:.3g} times the trace{part}"


def _in_words(study: Study, priced: Priced) -> str:
    unprotected, kept = study.controls[0], study.kept_by(priced)
    at_least = "" if priced.is_limit else "at least "
    text = f"{priced.control}: can serve {at_least}{priced.capacity:.3g} times the trace's load"
    if not priced.capacity:
        text = f"{priced.control}: is not timely at any load that was tried"
    elif priced is not unprotected and unprotected.capacity:
        each = f" for each of its {priced.engines} engines" if priced.engines > 1 else ""
        text += f", which keeps {kept:.0%} of the unprotected capacity{each}"
    if priced is unprotected:
        return f"{text}. It closes the cache, and leaves batching open."
    run, before = _shown(study, priced)[0], _shown(study, unprotected)[0]
    costs = [
        _cost_to(name, figures, before.parties[name]) for name, figures in run.parties.items() if name in before.parties
    ]
    return f"{text}. At {run.load:.3g} times the trace, a median reply takes: {'; '.join(costs)}."


def _cost_to(name: str, now: Figures, before: Figures) -> str:
    if not (now.reply and before.reply):
        return f"for {name}, an unknown time, since no reply finished"
    lost = (
        f", and {part:.0%} are refused or never end"
        if (part := (now.refused + now.unfinished) / now.requests) >= 0.005
        else ""
    )
    return f"for {name}, {now.reply[0] / before.reply[0]:,.1f} times as long{lost}"


def why_not_to_write(study: Study) -> str | None:
    """Says who would be late with the proposed sizes, at the load that was asked for."""
    recommended = (each for each in study.controls if study.fleet and each.control == study.fleet.recommended)
    run = _shown(study, next(recommended, study.proposal or study.controls[0]))[0]
    late = [name for name, figures in run.parties.items() if figures.timely < ENOUGH]
    if not (study.sizing and late):
        return None
    return (
        f"at {_load(study, run)}, under {ENOUGH:.0%} of the replies are timely for {', '.join(late)}. "
        "Add replicas; `--simulate MODEL --replicas N` compares their layouts"
    )


def _advice(study: Study) -> list[str]:
    kept, advice = study.capacity_kept, list(study.speeds)
    if study.fleet:
        return [_recommendation(study, study.fleet), *advice]
    if problem := why_not_to_write(study):
        advice.append(f"Do not use the proposed shares: {problem}.")
    elif study.sizing and (large := study.sizing.better_dedicated):
        cause = "it needs half the engine, or is late at its busiest with all that the pool can spare"
        advice.append(f"A dedicated backend is the better buy for {', '.join(large)}: {cause}.")
    if {"shares", "dedicated"} <= kept.keys() and kept["shares"] != kept["dedicated"]:
        better = "Shares" if kept["shares"] > kept["dedicated"] else "Dedicated backends"
        advice.append(f"{better} are the better buy: more timely load for each engine, with the policy's share sizes.")
    return advice


def _recommendation(study: Study, fleet: Fleet) -> str:
    replicas = study.settings.replicas
    what = {
        PRIVATE: f"Make {fleet.holders} of the {replicas} replicas private, as `init --shares` does, "
        "and leave the others as stock vLLM",
        EVERYWHERE: f"Put shares on all {replicas} replicas",
        ON_A_FEW: f"Put shares on {fleet.holders} of the {replicas} replicas, and leave the others as stock vLLM",
        DEDICATED: "Give each sensitive tenant a replica of its own, and leave all replicas as stock vLLM",
    }[fleet.recommended]
    best = next(each for each in study.controls if each.control == fleet.recommended)
    run, before = _shown(study, best)[0], _shown(study, study.controls[0])[0]
    if run.timely < ENOUGH:
        return f"No layout of {replicas} replicas is timely at this load, so add replicas. Until then: {what}."
    now, then = (each.parties[POOL].reply if POOL in each.parties else [] for each in (run, before))
    pool = f", and an ordinary tenant's median reply takes {now[0] / then[0]:.2f} times as long" if now and then else ""
    return f"{what}: that keeps {study.kept_by(best):.0%} of the unprotected capacity{pool}."


def _policy_lines(study: Study) -> list[str]:
    if not (sizing := study.sizing):
        return []
    lines = ["# Proposed.", "tenants:"]
    for name, share in sizing.shares.items():
        setting = "  # better on a backend of its own" if name in sizing.better_dedicated else ""
        lines += [
            f'  - name: "{name}"',
            f"    scheduling: {{share: {share:.0%}, memory: {sizing.memory[name]:.0%}}}{setting}",
        ]
    return lines


def _curves(study: Study) -> tuple[float, dict[str, list[tuple[float, float]]]]:
    """Returns the highest load, and each control's points in the plot. Loads are per engine."""
    top = max(run.load / each.engines for each in study.controls for run in each.runs)
    return top, {
        each.control: [(_WIDTH * run.load / each.engines / top, _HEIGHT * (1 - run.timely)) for run in each.runs]
        for each in study.controls
    }


def _pair(quantiles: list[float]) -> str:
    return f"{duration(quantiles[0])} / {duration(quantiles[-1])}" if quantiles else "-"


def _charges(figures: Figures) -> list[str]:
    return [f"{figures.refused + figures.unfinished:,}", f"{figures.slips:,}", f"{figures.bits:,.0f}"]
