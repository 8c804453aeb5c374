"""How each client is started, with the settings that it needs."""

import contextlib
import json
import os
import select
import shutil
import signal
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from tests.clients.install import FOLDER, program

DRIVERS = Path(__file__).parent / "drivers"
PATIENCE = 180
QUIET = {
    "DO_NOT_TRACK": "1",
    "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
    "DISABLE_AUTOUPDATER": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_OFFLINE": "1",
    "LANGSMITH_TRACING": "false",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
}


class Case(NamedTuple):
    url: str
    key: str
    model: str
    route: str
    stream: bool
    prompt: str


class Failure(Exception):
    pass


@contextlib.contextmanager
def _started(command, home, env=None, **streams):
    """Nothing of the caller's environment but PATH gets through: no keys, no proxies."""
    base = {"PATH": os.environ["PATH"], "HOME": str(home), "LANG": "C.UTF-8", "PYTHONPYCACHEPREFIX": str(home / "pyc")}
    env = base | QUIET | (env or {})
    with subprocess.Popen(command, cwd=home, env=env, text=True, start_new_session=True, **streams) as process:
        try:
            yield process
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def _output(command, home, env=None):
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with _started(command, home, env, **pipes) as process:
        try:
            shown, errors = process.communicate(timeout=PATIENCE)
        except subprocess.TimeoutExpired:
            raise Failure(f"no end within {PATIENCE} s") from None
    if process.returncode:
        raise Failure(f"exit {process.returncode}: {(shown + errors)[-500:]}")
    return shown


def _command(run):
    """A program that is started anew for each case."""
    return lambda home: contextlib.nullcontext(lambda case: run(home, case))


def _driver(command):
    """A library is imported once. Its driver reads a case and writes an outcome, each a line of JSON."""

    @contextlib.contextmanager
    def session(home):
        with (
            tempfile.TemporaryFile("w+") as log,
            _started(command(home), home, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log) as process,
        ):

            def run(case):
                with contextlib.suppress(BrokenPipeError):
                    os.write(process.stdin.fileno(), json.dumps(case._asdict()).encode() + b"\n")
                if not select.select([process.stdout], [], [], PATIENCE)[0]:
                    process.kill()
                    raise Failure(f"no end within {PATIENCE} s")
                if not (line := process.stdout.readline()):
                    log.seek(0)
                    raise Failure(f"the driver stopped: {log.read()[-500:]}")
                outcome = json.loads(line)
                if "error" in outcome:
                    raise Failure(outcome["error"][:500])
                return outcome["text"]

            yield run

    return session


def _python(name):
    return _driver(lambda home: [program(name, "python"), DRIVERS / f"with_{name.replace('-', '_')}.py"])


def _ai_sdk(home):
    # Node looks for packages beside the script.
    (home / "node_modules").symlink_to(FOLDER / "ai-sdk" / "node_modules")
    return [program("ai-sdk", "node"), shutil.copy(DRIVERS / "with_ai_sdk.mjs", home)]


def _codex(home, case):
    (home / ".codex").mkdir(exist_ok=True)
    (home / ".codex" / "config.toml").write_text(f"""
        model = "{case.model}"
        model_provider = "partywall"
        web_search = "disabled"
        check_for_update_on_startup = false
        analytics.enabled = false
        feedback.enabled = false
        features.plugins = false

        [model_providers.partywall]
        name = "Partywall"
        base_url = "{case.url}/v1"
        env_key = "PARTYWALL_KEY"
        supports_websockets = true
    """)
    command = [program("codex", "codex"), "exec", "--skip-git-repo-check", case.prompt]
    return _output(command, home, {"PARTYWALL_KEY": case.key})


def _claude_code(home, case):
    command = [program("claude-code", "claude"), "-p", case.prompt, "--allowedTools", "Bash(printf:*)"]
    env = {"ANTHROPIC_BASE_URL": case.url, "ANTHROPIC_AUTH_TOKEN": case.key, "ANTHROPIC_MODEL": case.model}
    # With a key left over from another provider, it sends both.
    env |= {"ANTHROPIC_DEFAULT_HAIKU_MODEL": case.model, "ANTHROPIC_API_KEY": "a-key-that-is-left-over"}
    return _output(command, home, env)


def _guidellm(home, case):
    requests, data, report = 3, home / "prompts.json", home / "benchmarks.json"
    data.write_text(json.dumps([{"prompt": case.prompt, "output_tokens_count": 32}] * requests))
    report.unlink(missing_ok=True)
    backend = {"kind": "openai_http", "target": case.url, "api_key": case.key, "model": case.model}
    options = {
        "--backend": json.dumps(backend | {"stream": case.stream}),
        "--profile": "kind=synchronous",
        "--constraint": f"kind=max_requests,count={requests}",
        "--data": f"kind=json_file,path={data}",
    }
    _output([program("guidellm", "guidellm"), "run", *(word for pair in options.items() for word in pair)], home)
    outcomes = json.loads(report.read_text())["benchmarks"][0]["requests"]
    if outcomes["errored"]:
        raise Failure(str(outcomes["errored"][0]["info"]["error"])[:500])
    return " ".join(request["output"] or "" for request in outcomes["successful"])


class Client(NamedTuple):
    session: Callable
    """Given a home folder, a context that yields a function from a `Case` to the text that the client showed."""
    routes: tuple = ("chat", "responses", "messages")
    streams: tuple = (True, False)
    has_tools: bool = True


CLIENTS = {
    "codex": Client(_command(_codex), ("responses",), (True,)),
    "claude-code": Client(_command(_claude_code), ("messages",), (True,)),
    "agents": Client(_python("agents"), ("chat", "responses")),
    "litellm": Client(_python("litellm")),
    "langchain": Client(_python("langchain")),
    "pydantic-ai": Client(_python("pydantic-ai")),
    "ai-sdk": Client(_driver(_ai_sdk)),
    "guidellm": Client(_command(_guidellm), ("chat",), has_tools=False),
}
