"""The check for batch invariance, as `partywall calibrate` runs it against the whole vLLM in batch-invariant mode."""

import json
import os
import subprocess

import pytest

from tests.support.shares import shares_policy
from tools.servers import PARTYWALL, free_port
from tools.standin.launch import INVARIANT, standin

pytestmark = pytest.mark.timeout(900)


def test_it_passes_on_an_invariant_engine_and_fails_on_one_that_varies_for_one_size_of_chunk(tmp_path):
    control, path = f"127.0.0.1:{free_port()}", tmp_path / "policy.yaml"
    with standin(*INVARIANT["flags"], "--max-model-len", 4096, env=INVARIANT["env"], control=control) as engine:
        path.write_text(json.dumps(shares_policy(ticks=None, main={"url": engine.url, "control": control})))

        def calibrate():
            command = [*PARTYWALL, "calibrate", path, "--max-seconds", "3"]
            return subprocess.run(command, env=os.environ | engine.env, capture_output=True, text=True, check=True)

        passed = calibrate().stdout
        engine.device(varies_at_chunk=37)
        failed = calibrate().stdout
    assert "probe_digest" in passed and "The shares run in one forward pass" in passed
    assert "probe_digest" not in failed and "logprobs changed beside a chunk of a prompt" in failed
