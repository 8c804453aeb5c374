"""A stand-in for a GPU, over which the whole official vLLM runs. `launch.standin` starts it."""


def register():
    """vLLM calls this while it resolves `vllm.platforms`, so this file must not import vLLM."""
    return "tools.standin.vllm_platform.StandInPlatform"
