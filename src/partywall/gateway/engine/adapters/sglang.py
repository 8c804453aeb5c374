from partywall.gateway.engine.adapters.adapter import Facts, Get, SaltingAdapter, Speculation
from partywall.wire.dialect import count
from partywall.wire.shape import object_or_empty


class SGLang(SaltingAdapter):
    resumes = {"completions": {}, "chat": {"continue_final_message": True}}
    advice_on_seeds = "start SGLang with --enable-deterministic-inference"

    async def inspect(self, get: Get) -> Facts:
        # This body holds the engine's API keys: two fields are read and the rest is dropped.
        settings = object_or_empty(await get("/server_info") or await get("/get_server_info") or b"")
        speculation: Speculation | None = "none" if "speculative_algorithm" in settings else None
        if algorithm := settings.get("speculative_algorithm"):
            speculation = "shared_pool" if str(algorithm).upper() == "NGRAM" else "private"
        ranks = count(settings.get("dp_size"))
        if settings.get("enable_deterministic_inference") is True:
            # Every request then has a stream of its own, and the sampler asserts that none uses `min_p`.
            return Facts(speculation=speculation, ranks=ranks, unsupported=("min_p",))
        return Facts(speculation=speculation, ranks=ranks, unseeded_routes=("chat", "completions", "responses"))
