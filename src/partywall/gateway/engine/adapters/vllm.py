import re

from partywall.gateway.engine.adapters.adapter import Facts, Get, SaltingAdapter, Speculation


class Vllm(SaltingAdapter):
    resumes = {"completions": {}, "chat": {"continue_final_message": True, "add_generation_prompt": False}}

    async def inspect(self, get: Get) -> Facts:
        metrics = await get("/metrics") or b""
        # With --disable-log-stats these series are missing, and nothing shows.
        speculation: Speculation | None = "none" if b"vllm:num_requests_running" in metrics else None
        if b"vllm:spec_decode_" in metrics:
            speculation = "private"  # Or `suffix`, whose drafts are shared: the metrics do not say.
        ranks = {int(rank) for rank in re.findall(rb'vllm:num_requests_running{[^}]*\bengine="(\d+)"', metrics)}
        # Behind an outside balancer a server has only some of the ranks, and takes no others.
        return Facts(speculation=speculation, ranks=len(ranks) if ranks == set(range(len(ranks))) else None)
