import re

from partywall.controls.core.plugin import PLUGIN_METRIC, SEED_ARGUMENT
from partywall.gateway.engine.adapters.adapter import Facts, Get, SaltingAdapter, Speculation
from partywall.wire.dialect import Dialect
from partywall.wire.shape import Json

_CPU_BUILD = re.compile(rb'vllm:cache_config_info{[^}]*\bblock_size="128"[^}]*\bkv_cache_memory_bytes="\d')
_CRASHES = "vLLM's CPU build dies when it reads a seeded prompt in chunks; install Partywall in its environment"


class Vllm(SaltingAdapter):
    resumes = {"completions": {}, "chat": {"continue_final_message": True, "add_generation_prompt": False}}
    seeded_routes = ("chat", "completions", "responses")
    advice_on_seeds = "install Partywall in vLLM's environment"

    async def inspect(self, get: Get) -> Facts:
        metrics = await get("/metrics") or b""
        # With --disable-log-stats these series are missing, and nothing shows.
        speculation: Speculation | None = "none" if b"vllm:num_requests_running" in metrics else None
        if b"vllm:spec_decode_" in metrics:
            speculation = "private"  # Or `suffix`, whose drafts are shared: the metrics do not say.
        ranks = {int(rank) for rank in re.findall(rb'vllm:num_requests_running{[^}]*\bengine="(\d+)"', metrics)}
        has_plugin = PLUGIN_METRIC.encode() in metrics
        return Facts(
            speculation=speculation,
            # Behind an outside balancer a server has only some of the ranks, and takes no others.
            ranks=len(ranks) if ranks == set(range(len(ranks))) else None,
            unseeded_routes=() if has_plugin else ("messages",),
            trouble_with_seeds=_CRASHES if not has_plugin and _CPU_BUILD.search(metrics) else None,
        )

    def seed(self, request: Json, dialect: Dialect, seed: int) -> None:
        super().seed(request, dialect, seed)
        if dialect.name == "messages":
            request["vllm_xargs"] = request.get("vllm_xargs", {}) | {SEED_ARGUMENT: seed}
