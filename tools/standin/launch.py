"""Start the whole official vLLM over the stand-in device, on loopback."""

import contextlib
import json
import os
import secrets
import shutil
import signal
import tempfile
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

from tools import vllm_wheels
from tools.servers import Running, free_port, running
from tools.standin.cost import CONTEXT_TOKENS
from tools.standin.device import FOLDER_VARIABLE, PID_FILE, Options

MODEL = "standin"
DRAFTS = ["--speculative-config", '{"method": "ngram_gpu", "num_speculative_tokens": 3}']
INVARIANT = {"flags": ["--attention-backend", "TRITON_ATTN"], "env": {"VLLM_BATCH_INVARIANT": "1"}}
SHARES = ["--scheduler-cls", "partywall.vllm.Scheduler", "--enable-prompt-tokens-details"]


class StandIn(Running):
    """`env` is what a gateway needs in its environment to use this engine's shares."""

    def __init__(self, process, port, log, *, folder, options, secret):
        super().__init__(process, port, log)
        self._folder, self._options = folder, options
        self.api_pid, self.core_pid, self.env = process.pid, None, {"PARTYWALL_SECRET": secret}

    def device(self, pause=None, rewind=False, **changes):
        """From the next step on. `pause` is seconds from now, and `rewind` starts the shared random stream again."""
        if pause is not None:
            changes["paused_until"] = time.monotonic() + pause
        self._options = replace(self._options, rewinds=self._options.rewinds + rewind, **changes)
        self._options.write(self._folder)


@contextlib.contextmanager
def standin(*flags, control=None, device=None, core=None, engine_core=None, port=None, env=None):
    """With `control` it has shares, and otherwise it is stock. `device` has the fields of `device.Options`."""
    options, port = Options(**device or {}), port or free_port()
    wheel = vllm_wheels.environment(os.environ.get(vllm_wheels.WHEEL_VARIABLE, "pinned"))
    secret = (os.environ | (env or {})).get("PARTYWALL_SECRET") or secrets.token_hex(32)
    with tempfile.TemporaryDirectory() as name, contextlib.ExitStack() as stack:
        folder = Path(name)
        options.write(folder)
        _write_entry_point(folder)
        model = _copy_model(Path(wheel["CHECKPOINT"]), folder / "model")
        env = {
            "PYTHONPATH": f"{folder}:{wheel['PYTHONPATH']}",
            FOLDER_VARIABLE: name,
            "VLLM_PLUGINS": "standin,partywall" if control else "standin",
            "PARTYWALL_CONTROL": control or "",
            "PARTYWALL_SECRET": secret,
            "VLLM_NO_USAGE_STATS": "1",
            "VLLM_HOST_IP": "127.0.0.1",
            "HF_HUB_OFFLINE": "1",
            "OMP_NUM_THREADS": "1",
            # Nothing compiled the unpacked wheel, and without bytecode every start is slow.
            "PYTHONDONTWRITEBYTECODE": "",
            **(env or {}),
        }
        command = [vllm_wheels.PYTHON, "-m", "vllm.entrypoints.cli.main", "serve", model, "--served-model-name", MODEL]
        # A real platform would choose the block size, and would have a model to compile.
        command += ["--host", "127.0.0.1", "--port", port, "--block-size", 16, "--enforce-eager"]
        command += [*(SHARES if control else []), *flags]
        kind = partial(StandIn, folder=folder, options=options, secret=secret)
        stack.callback(_end_the_core, folder)
        server = stack.enter_context(running(command, port, "/health", core, env, patience=400, kind=kind))
        server.core_pid = int((folder / PID_FILE).read_text())
        _pin(server.core_pid, os.sched_getaffinity(0) if engine_core is None else {engine_core})
        yield server


def _write_entry_point(folder):
    (named := folder / "standin-0.dist-info").mkdir()
    (named / "METADATA").write_text("Metadata-Version: 2.1\nName: standin\nVersion: 0\n")
    (named / "entry_points.txt").write_text("[vllm.platform_plugins]\nstandin = tools.standin:register\n")


def _copy_model(source, target):
    """Its configuration and tokenizer, with a longer context."""
    shutil.copytree(source, target, ignore=shutil.ignore_patterns("*.safetensors"), copy_function=shutil.copyfile)
    for name, key in (("config.json", "max_position_embeddings"), ("tokenizer_config.json", "model_max_length")):
        (target / name).write_text(json.dumps(json.loads((source / name).read_text()) | {key: CONTEXT_TOKENS}))
    return target


def _pin(pid, cores):
    for thread in Path(f"/proc/{pid}/task").iterdir():
        with contextlib.suppress(ProcessLookupError):
            os.sched_setaffinity(int(thread.name), cores)


def _end_the_core(folder):
    """It outlives an API server that was killed."""
    with contextlib.suppress(FileNotFoundError, ProcessLookupError, PermissionError):
        pid = int((folder / PID_FILE).read_text())
        # If it has ended, its id may be another process's by now. Only ours has that file open.
        while any(link.resolve() == folder.resolve() / PID_FILE for link in Path(f"/proc/{pid}/fd").iterdir()):
            os.kill(pid, signal.SIGKILL)
            time.sleep(0.05)
