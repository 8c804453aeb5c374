"""Ask a running gateway for its status, and print it."""

from typing import Any

import msgspec
from rich.console import Console
from rich.text import Text

from partywall.errors import UserError
from partywall.gateway.process.admin import GatewayStatus
from partywall.net.address import Address
from partywall.net.client import Client
from partywall.net.response import NetworkError
from partywall.report.terminal import say, table
from partywall.report.wording import printable


async def ask_for_status(url: str) -> GatewayStatus:
    try:
        response = await Client(Address.parse(url)).request("GET", "/status", {}, silence=10)
        return msgspec.json.decode(await response.body(), type=GatewayStatus)
    except (NetworkError, msgspec.DecodeError) as error:
        advice = "start the gateway with --admin-port, and give that port here"
        raise UserError(f"{url} gave no status ({error}); {advice}") from None


def print_status(console: Console, status: GatewayStatus, declared: list[str]) -> None:
    say(console, f"The gateway is not ready: {status.problem}." if status.problem else "The gateway is ready.", "bold")
    running = {name for each in status.replicas for name in (each.name, each.name.rpartition("@")[0])}
    if missing := [name for name in declared if name not in running]:
        say(console, f"The policy has backends that the gateway lacks: {', '.join(missing)}. Reload it.", "yellow")
    for replica in status.replicas:
        console.print()
        cause = replica.controls.get("degraded")
        say(console, f"{replica.name}: {replica.problem or (f'degraded: {cause}' if cause else 'serving')}", "bold")
        placed = ", ".join([*replica.sensitive_tenants, f"{replica.ordinary_tenants} ordinary tenants"])
        say(console, f"Placed here: {placed}. Ordinary requests now: {replica.ordinary_requests}.", indent=2)
        if "pace" in replica.controls:
            _print_shares(console, replica.controls)
    if status.nearest_their_limits:
        console.print()
        rows = table("tenant", "account", "used")
        for each in status.nearest_their_limits:
            rows.add_row(Text(printable(each.tenant)), Text(printable(each.kind)), f"{each.used:.1%}")
        console.print(rows)


def _print_shares(console: Console, figures: dict[str, Any]) -> None:
    pace = f"Its steps take {figures['pace']:.2f} times as long as calibrated"
    say(console, f"{pace}. Stalls since the gateway started: {figures['stalls']}.", indent=2)
    most = f"up to {figures['most_bits']:,.0f} bits a period through this process"
    say(console, f"Its stalls, pauses and outages can show a tenant {most}, on top of a budget.", indent=2)
    say(console, f"The shares' forward passes run {figures['batches']}.", indent=2)
    shares = dict(figures["shares"])
    if figures.get("is_private"):
        # Only canaries use a private replica's pool, so the shares divide the whole engine.
        del shares["(pool)"]
    whole = sum(share["size"] for share in shares.values())
    for name, share in shares.items():
        state = f"{share['requests']} of at most {share['places']} requests" if share["in_force"] else "not in force"
        say(console, f"{name}: {share['size'] / whole:.0%} of the engine, {state}.", indent=4)
