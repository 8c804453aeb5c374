"""What `check`, `budget` and `calibrate` print."""

import math
from typing import TYPE_CHECKING, Any

from rich.console import Console
from rich.padding import Padding
from rich.text import Text
from ruamel.yaml import YAML

from partywall.errors import UserError
from partywall.policy.changes import restart_reasons
from partywall.policy.plan import Plan
from partywall.report.check.assessment import Assessment, assess
from partywall.report.check.windows import lost_capacity
from partywall.report.terminal import say, table
from partywall.report.wording import duration

if TYPE_CHECKING:
    from partywall.calibrate.deadlines import Proposal
    from partywall.calibrate.forecast import Forecast
    from partywall.calibrate.shares import ShareProposal
    from partywall.gateway.quota.statement import StatementLine

_STATES = {"closed": ("closed", "green"), "bounded": ("bounded", "cyan"), "open": ("OPEN", "bold red")}
_BASES = {
    "proved": "bits, a proved bound",
    "estimate": "bits, an ESTIMATE",
    "uncharged": "bits, never charged",
    "unbounded": "bits, NO BOUND",
    "": "",
}
_NAMES_SHOWN = 8
# This budget is enough to reserve a slip for fifty requests at once.
_LEAST_PROPOSED_BITS = 2000
_ASSESSMENT_LEGEND = (
    "A bounded leak is limited to a budget of bits, or to what its row says. The pool is the tenants that have no "
    "share. A slip is a reply that is late, and a stall is a delay of the whole engine. Numerics are the rounding "
    "errors that follow a batch's shape, and can change a reply's text."
)
_STATEMENT_LEGEND = (
    "The account nearest to its limit is first. `used` includes the tokens that running requests have reserved. "
    "A gateway draws some of each limit ahead of need, and gives that back when it stops."
)


def print_assessment(console: Console, plan: Plan, only: str | None) -> None:
    if only and only not in plan.tenants:
        raise UserError(f"the policy has no tenant named {only}")
    for warning in filter(None, map(lost_capacity, plan.backends)):
        say(console, f"Warning: {warning}", "bold yellow")
    alike: dict[object, list[Assessment]] = {}
    for each in assess(plan):
        if only in (None, each.tenant.name):
            alike.setdefault(
                (each.tenant.sensitive, *each.channels.items(), *each.terms.items(), *each.warnings), []
            ).append(each)
    for group in alike.values():
        names = ", ".join(each.tenant.name for each in group[:_NAMES_SHOWN])
        more = f" and {len(group) - _NAMES_SHOWN} more" if len(group) > _NAMES_SHOWN else ""
        say(console, f"{names}{more}{' (sensitive)' if group[0].tenant.sensitive else ''}", "bold")
        rows = table("what others can learn", "state", "why")
        for channel, (state, why) in group[0].channels.items():
            rows.add_row(channel, Text(*_STATES[state]), Text(why))
        console.print(Padding(rows, (0, 0, 0, 2), expand=False))
        for term, text in group[0].terms.items():
            say(console, f"{term}: {text}", indent=2)
        for warning in group[0].warnings:
            say(console, f"Warning: {warning}", "yellow", indent=2)
        console.print()
    say(console, _ASSESSMENT_LEGEND, "dim")
    say(console, "The policy is valid. Tenants that collude add their budgets up, and so do periods.")
    say(console, "All of this assumes that only the gateway can reach the engines, and that they are as declared.")


def print_restart_advice(console: Console, plan: Plan, running: Plan | None) -> None:
    if running is None:
        windowed = ", ".join(backend.name for backend in plan.backends if backend.turns)
        sensitive = f" On {windowed}, that includes adding or removing a sensitive tenant." if windowed else ""
        say(
            console,
            f"SIGHUP applies new keys at once. A change to windows, the store or TLS needs a restart.{sensitive}",
        )
        say(console, "To see whether this policy needs one, pass the one in force as --running.")
        return
    store = running.policy.store
    # The variable may be set only where the gateway runs, and a store that is named by one is usually shared.
    reasons = list(restart_reasons(running, plan, not isinstance(store, str) or "://" in store))
    for reason in reasons:
        say(console, f"Needs a restart: {reason}.", "bold yellow")
    say(console, "A reload would apply only the new keys." if reasons else "A reload (SIGHUP) is enough.")


def print_statement(console: Console, entries: list["StatementLine"]) -> None:
    rows = table("name", "account", "used", "of limit", "", "drawn ahead", "new period in")
    for entry in entries:
        used, limit, ahead = (
            f"{figure:,.{3 if entry.basis else 0}f}" for figure in (entry.used, entry.limit, entry.drawn_ahead)
        )
        rows.add_row(
            Text(entry.holder),
            entry.kind,
            used,
            limit,
            _BASES[entry.basis],
            ahead,
            duration(entry.seconds_left or None),
        )
    console.print(rows)
    if spent := [entry.used for entry in entries if entry.kind == "leakage" and entry.used]:
        proposed = max(_LEAST_PROPOSED_BITS, 100 * math.ceil(2 * max(spent) / 100))
        say(
            console,
            f"If this period is typical and nearly over, `leakage_budget_bits: {proposed}` covers twice its use.",
        )
    say(console, _STATEMENT_LEGEND, "dim")


def print_proposals(
    console: Console, proposals: dict[str, "Proposal | ShareProposal"], keys: dict[str, Any], miss_rate: float
) -> None:
    """Print the proposals as YAML that can be merged into the policy."""
    yaml = YAML()
    yaml.indent(mapping=2, sequence=4, offset=2)
    yaml.dump(keys, console.file)
    for name, each in proposals.items():
        load = f"{each.concurrency} at once" if hasattr(each, "concurrency") else "with shares"
        lines = [f"{name}: {load}; {each.missed} of {each.samples} replies would have slipped."]
        if hasattr(each, "forecast") and hasattr(each, "numerics"):
            passes = "run in one forward pass" if each.forecast.is_joined else "get forward passes of their own"
            lines += [f"The shares {passes}: {each.numerics.finding}.", *_forecast_lines(each.forecast)]
        elif each.samples * miss_rate < 3:
            lines.append(f"So few can show a miss rate of only about {3 / each.samples:.1%}; send more to be surer.")
        # The comments bypass the console's line wrapping, or the output would not be YAML.
        console.file.write("".join(f"# {line}\n" for line in lines))


def _forecast_lines(forecast: "Forecast") -> list[str]:
    stock = forecast.stock
    lines = [
        f"For one request of {forecast.prompt:,} tokens in and {forecast.reply} out, on a quiet engine:",
        f"  Stock vLLM starts the reply after {duration(stock.first)}, and ends it after {duration(stock.whole)}.",
    ]
    for who, wait in (("An ordinary tenant", forecast.ordinary), ("A sensitive tenant", forecast.sensitive)):
        if wait:
            times = f"{duration(wait.first)} for the start, and {duration(wait.whole)} for the end"
            lines.append(f"  {who} will wait {times} ({wait.whole / stock.whole:.2f} times stock's).")
    lines.append(f"Each token is held for {duration(forecast.hold)}, of which the shares' lead is a part.")
    lines += [f"The smallest share gets {forecast.speed}."] * bool(forecast.speed)
    lines += [f"WARNING: {forecast.slowness}"] * bool(forecast.slowness)
    return lines + [f"WARNING: {forecast.problem}."] * bool(forecast.problem)
