from partywall.gateway.engine.adapters.adapter import Facts, Get, SaltingAdapter, Speculation
from partywall.wire.dialect import count
from partywall.wire.shape import object_or_empty


class SGLang(SaltingAdapter):
    resumes = {"completions": {}, "chat": {"continue_final_message": True}}

    async def inspect(self, get: Get) -> Facts:
        # This body holds the engine's API keys: two fields are read and the rest is dropped.
        settings = object_or_empty(await get("/server_info") or await get("/get_server_info") or b"")
        speculation: Speculation | None = "none" if "speculative_algorithm" in settings else None
        if algorithm := settings.get("speculative_algorithm"):
            speculation = "shared_pool" if str(algorithm).upper() == "NGRAM" else "private"
        return Facts(speculation=speculation, ranks=count(settings.get("dp_size")))
