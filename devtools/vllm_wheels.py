"""Run `tests/in_vllm` against the official vLLM wheels: the oldest that is supported, and the newest.

Their scheduler needs no GPU, so one environment with PyTorch and the wheels' other requirements serves both. Any
arguments are given to its Python in place of the tests.
"""

import email
import os
import re
import subprocess
import sys
import venv
import zipfile
from pathlib import Path

from devtools.fetch import TOOLS, checkpoint

ROOT = Path(__file__).parent.parent
HOME = TOOLS / "vllm"
PYTHON = HOME / "env/bin/python"
WHEELS = {"oldest": "vllm==0.32.0", "newest": "vllm"}
TESTS = ["-m", "pytest", "--disable-warnings", "--confcutdir", "tests/in_vllm", "tests/in_vllm/test_scheduler.py"]
TORCH = "torch==2.13.0"
FOR_A_GPU = re.compile(
    r"torch|nvidia|nvtx|cuda|triton|flashinfer|tilelang|kernels|tokenspeed|pynv|fastsafetensors|instanttensor",
    re.IGNORECASE,
)


def pip(*arguments):
    subprocess.run([PYTHON, "-m", "pip", "-q", "--disable-pip-version-check", *arguments], check=True)


def unpack(label, requirement):
    """The folder of the wheel's Python files, and what it needs without a GPU."""
    pip("download", "--no-deps", "--only-binary", ":all:", "-d", HOME / label, requirement)
    wheel = max((HOME / label).glob("*.whl"), key=lambda path: path.stat().st_mtime)
    folder = wheel.with_suffix("")
    with zipfile.ZipFile(wheel) as archive:
        if not folder.exists():
            archive.extractall(folder, [name for name in archive.namelist() if not name.endswith(".so")])
    metadata = email.message_from_string(next(folder.glob("*.dist-info/METADATA")).read_text())
    needs = [need for need in metadata.get_all("Requires-Dist") if "extra ==" not in need]
    return folder, [need for need in needs if not FOR_A_GPU.search(re.match(r"[\w.-]+", need)[0])]


def main():
    if not PYTHON.exists():
        venv.create(HOME / "env", with_pip=True)
    failed = False
    for label, requirement in WHEELS.items():
        folder, needs = unpack(label, requirement)
        pip("install", "--no-compile", TORCH, "pytest", "pytest-timeout", *needs)
        print(folder.name, flush=True)
        env = os.environ | {"PYTHONPATH": f"{folder}:{ROOT / 'src'}", "CHECKPOINT": str(checkpoint())}
        failed |= subprocess.run([PYTHON, *(sys.argv[1:] or TESTS)], cwd=ROOT, env=env).returncode != 0
    sys.exit(failed)


if __name__ == "__main__":
    main()
