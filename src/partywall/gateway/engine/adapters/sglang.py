from partywall.gateway.engine.adapters.adapter import Facts, Get, SaltingAdapter, Speculation
from partywall.wire.dialect import count
from partywall.wire.shape import object_or_empty

_SECOND_TIERS = ("enable_hierarchical_cache", "enable_lmcache", "enable_flexkv", "kv_connector_cls")


class SGLang(SaltingAdapter):
    resumes = {"completions": {}, "chat": {"continue_final_message": True}}
    advice_on_seeds = "start SGLang with --enable-deterministic-inference"

    async def inspect(self, get: Get) -> Facts:
        # This body holds the engine's API keys: a few fields are read and the rest is dropped.
        settings = object_or_empty(await get("/server_info") or await get("/get_server_info") or b"")
        speculation: Speculation | None = "none" if "speculative_algorithm" in settings else None
        if algorithm := settings.get("speculative_algorithm"):
            speculation = "shared_pool" if str(algorithm).upper() == "NGRAM" else "private"
        # In this mode each request has its own random stream, and the sampler asserts that none uses `min_p`.
        is_seeded = settings.get("enable_deterministic_inference") is True
        return Facts(
            speculation=speculation,
            may_share_drafts=speculation not in ("none", "private"),
            has_second_tier=any(map(settings.get, _SECOND_TIERS)),
            first_tier_tokens=count(settings.get("max_total_num_tokens")),
            ranks=count(settings.get("dp_size")),
            unseeded_routes=() if is_seeded else ("chat", "completions", "responses"),
            unsupported=("min_p",) if is_seeded else (),
        )
