"""A vLLM plug-in that makes the CPU build use its own fallback for matrix products, which is PyTorch's.

On a CPU without AVX-512, the build's usual oneDNN kernels happen to be batch-invariant. A run on those would show
nothing, because even the leaky twin would change no bit.
"""

import contextlib
import tempfile
from pathlib import Path

from tools import vllm_wheels


def register():
    from vllm import _custom_ops

    _custom_ops._supports_onednn = False


@contextlib.contextmanager
def environment():
    with tempfile.TemporaryDirectory() as folder:
        (named := Path(folder) / "torch_linear-0.dist-info").mkdir()
        (named / "METADATA").write_text("Metadata-Version: 2.1\nName: torch_linear\nVersion: 0\n")
        (named / "entry_points.txt").write_text(f"[vllm.general_plugins]\ntorch_linear = {__name__}:register\n")
        yield {"PYTHONPATH": f"{folder}:{vllm_wheels.environment('cpu')['PYTHONPATH']}"}
