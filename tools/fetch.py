"""Fetch llama.cpp, Valkey, nginx and the test model into `.tools`. What fails is named, and its tests skip."""

import functools
import shutil
import subprocess
import sys
from pathlib import Path

TOOLS = Path(__file__).resolve().parent.parent / ".tools"
LLAMA_SERVER = TOOLS / "env/bin/llama-server"
VALKEY_SERVER = TOOLS / "env/bin/valkey-server"
NGINX = TOOLS / "env/bin/nginx"
WHOLE_MODEL = TOOLS / "smollm2.gguf"
FAST_MODEL = TOOLS / "smollm2-3-layers.gguf"
CHECKPOINT_FILES = ["config.json", "generation_config.json", "model.safetensors", "tokenizer.json"]
CHECKPOINT_FILES += ["tokenizer_config.json", "special_tokens_map.json", "vocab.json", "merges.txt"]
PACKAGES = ["llama.cpp=9222=cpu*", "valkey-server=9", "nginx"]
HELM = TOOLS / "helm/bin/helm"
# Only `make test-deploy` needs these.
DEPLOY_PACKAGES = ["kubernetes-server", "kubernetes-client", "etcd", "prometheus", "coredns"]
API_SERVER, KUBECTL, ETCD, PROMETHEUS, PROMTOOL, COREDNS = DEPLOY_PROGRAMS = [
    TOOLS / "deploy/bin" / name for name in ("kube-apiserver", "kubectl", "etcd", "prometheus", "promtool", "coredns")
]


@functools.cache
def checkpoint():
    """The folder of the test model. Its files are named, since not every mirror of the hub can list them."""
    from huggingface_hub import hf_hub_download

    paths = [hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", name) for name in CHECKPOINT_FILES]
    return Path(paths[0]).parent


def install(folder, packages, programs):
    if all(program.exists() for program in programs):
        return
    if not shutil.which("micromamba"):
        raise RuntimeError("micromamba is not on PATH; see mamba.readthedocs.io to install it")
    subprocess.run(
        ["micromamba", "create", "-q", "-y", "-p", TOOLS / folder, "-c", "conda-forge", *packages], check=True
    )


def fetch_programs():
    install("env", PACKAGES, (LLAMA_SERVER, VALKEY_SERVER, NGINX))
    install("helm", ["kubernetes-helm"], (HELM,))


def fetch_models():
    from tools.convert import convert

    for target, layers in ((FAST_MODEL, 3), (WHOLE_MODEL, 30)):
        if not target.exists():
            convert(checkpoint(), target, layers)


if __name__ == "__main__":
    TOOLS.mkdir(exist_ok=True)
    if "--deploy" in sys.argv:
        install("deploy", DEPLOY_PACKAGES, DEPLOY_PROGRAMS)
    for what, fetch in (("llama.cpp, Valkey and nginx", fetch_programs), ("the model", fetch_models)):
        try:
            fetch()
        except Exception as error:
            print(
                f"\n!!! COULD NOT FETCH {what}: {error}\n!!! Tests that need it will be skipped.\n",
                file=sys.stderr,
            )
