"""The client programs at pinned versions, in one folder for each set that can share its dependencies."""

import json
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
FOLDER = (ROOT / ".tools" / "clients").resolve()

PIP = {
    "agents": {"openai-agents": "0.30.0"},
    "litellm": {"litellm": "1.115.1"},
    "langchain": {"langchain": "1.7.1", "langchain-openai": "1.8.11", "langchain-anthropic": "1.9.3"},
    "pydantic-ai": {"pydantic-ai-slim[openai,anthropic]": "2.84.0"},
    "guidellm": {"guidellm": "0.8.1"},
}
NPM = {
    "codex": {"@openai/codex": "0.177.3"},
    "claude-code": {"@anthropic-ai/claude-code": "2.1.358"},
    # The AI SDK needs a newer Node than many systems have.
    "ai-sdk": {
        "ai": "7.1.5",
        "@ai-sdk/openai": "4.0.133",
        "@ai-sdk/anthropic": "4.0.119",
        "zod": "4.6.7",
        "node": "22.20.0",
    },
}
PINS = PIP | NPM


def version(name):
    return next(iter(PINS[name].values()))


def program(name, command):
    return FOLDER / name / ("bin" if name in PIP else "node_modules/.bin") / command


def install(name):
    folder, pins = FOLDER / name, PINS[name]
    stamp = folder / "installed"
    if stamp.exists() and stamp.read_text() == json.dumps(pins):
        return
    print(f"Installing {name} {version(name)}", file=sys.stderr)
    if name in PIP:
        subprocess.run([sys.executable, "-m", "venv", "--clear", "--without-pip", folder], check=True)
        pip = [sys.executable, "-m", "pip", "--python", program(name, "python"), "install", "-q", "--no-compile"]
        subprocess.run([*pip, *(f"{package}=={pin}" for package, pin in pins.items())], check=True)
    else:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "package.json").write_text(json.dumps({"private": True, "dependencies": pins}))
        subprocess.run(["npm", "install", "--no-package-lock", "--no-audit", "--no-fund"], cwd=folder, check=True)
    stamp.write_text(json.dumps(pins))
