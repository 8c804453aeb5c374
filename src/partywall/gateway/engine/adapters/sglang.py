from partywall.gateway.engine.adapters.adapter import Facts, Get, SaltingAdapter
from partywall.wire.shape import object_or_empty


class SGLang(SaltingAdapter):
    resumes = {"completions": {}, "chat": {"continue_final_message": True}}

    async def inspect(self, get: Get) -> Facts:
        # This body holds the engine's API keys: one field is read and the rest is dropped.
        settings = object_or_empty(await get("/server_info") or await get("/get_server_info") or b"")
        if not (algorithm := settings.get("speculative_algorithm")):
            return Facts()
        return Facts(speculation="shared_pool" if str(algorithm).upper() == "NGRAM" else "private")
