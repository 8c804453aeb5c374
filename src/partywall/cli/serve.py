import signal
from typing import Annotated

import typer
from typer import Option

from partywall.cli.options import PolicyFile


def serve(
    policy: PolicyFile,
    host: str = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535)] = 8400,
    admin_port: Annotated[
        int | None, Option(min=1, max=65000, help="Serve /metrics here. Tenants must not reach it.")
    ] = None,
    admin_host: str = "127.0.0.1",
    workers: Annotated[int, Option(min=1, max=256, help="Gateway processes. Each uses the next admin port.")] = 1,
    drain_seconds: Annotated[float, Option(min=0, help="How long replies may go on after SIGTERM.")] = 60,
    access_log: Annotated[bool, Option("--access-log", help="Log each request's tenant, outcome and size.")] = False,
    watch: Annotated[bool, Option("--watch", help="Reload the policy when its file or a key file changes.")] = False,
) -> None:
    """Run the gateway. SIGHUP reloads the policy, and SIGTERM drains."""
    # Until the gateway is up, a SIGHUP waits. Workers inherit this.
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGHUP])
    from partywall.controls.registry import CONTROLS
    from partywall.gateway.process import service
    from partywall.gateway.process.workers import serve_with_workers

    options = service.Options(CONTROLS, policy, host, port, admin_host, admin_port, drain_seconds, access_log, watch)
    if workers > 1:
        raise typer.Exit(serve_with_workers(options, workers))
    service.serve(options)
