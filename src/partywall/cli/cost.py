from pathlib import Path
from typing import Annotated

from typer import Option

from partywall.cli.options import Authorized, PolicyFile, fraction, positive


def cost(
    policy: PolicyFile,
    controls: Annotated[str, Option(help="Which to try.")] = "partition,noise,pacing,windows",
    seconds: Annotated[float, Option(callback=positive, help="The workload's length under each control.")] = 30,
    prompt_tokens: Annotated[int, Option(callback=positive)] = 128,
    output_tokens: Annotated[int, Option(callback=positive)] = 32,
    max_trials: Annotated[int, Option(callback=positive, help="For each control's batching audit.")] = 600,
    resolution: Annotated[float, Option(callback=fraction)] = 0.35,
    out: Path = Path("partywall-report"),
    authorized: Authorized = False,
) -> None:
    """Run one workload under each control, and show leak, latency and throughput side by side.

    It starts gateways of its own, with the policy's times, on the policy's first backend, and takes the
    whole engine: stop the real gateway first.
    """
    import uvloop

    from partywall.policy.loading import load_policy
    from partywall.studies.cost import CostSettings, study_costs

    names = tuple(controls.replace(",", " ").split())
    settings = CostSettings(names, seconds, prompt_tokens, output_tokens, max_trials, resolution)
    uvloop.run(study_costs(load_policy(policy), settings, out, authorized))
