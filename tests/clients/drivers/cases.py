"""What the Python drivers share. They run in their client's environment, without Partywall."""

import asyncio
import json
import sys
from types import SimpleNamespace


def echo(text: str) -> str:
    """Repeat a text."""
    return f"echoed-{text}"


def answer_with(run):
    outcomes, sys.stdout = sys.stdout, sys.stderr
    with asyncio.Runner() as runner:
        for line in sys.stdin:
            try:
                outcome = {"text": runner.run(run(SimpleNamespace(**json.loads(line)))) or ""}
            except Exception as error:
                outcome = {"error": f"{type(error).__name__}: {error}"}
            print(json.dumps(outcome), file=outcomes, flush=True)
