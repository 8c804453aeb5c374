from pathlib import Path
from typing import Annotated

from typer import Option


def demo(
    llama_cpp: Annotated[
        Path | None, Option(metavar="MODEL.gguf", help="Use real llama.cpp with this model, not the simulated engine.")
    ] = None,
    llama_server: Annotated[str, Option(help="The llama-server program.")] = "llama-server",
    out: Path = Path("partywall-demo"),
) -> None:
    """Audit a bare engine, then behind a partition, then with shares or pacing, and compare."""
    import uvloop

    from partywall.demo.story import run_demo

    uvloop.run(run_demo(out, llama_cpp, llama_server))
