from partywall.gateway.engine.adapters.adapter import Facts, Get, SaltingAdapter


class Vllm(SaltingAdapter):
    resumes = {"completions": {}, "chat": {"continue_final_message": True, "add_generation_prompt": False}}

    async def inspect(self, get: Get) -> Facts:
        metrics = await get("/metrics") or b""
        # The metrics show that it speculates, but not whether by `suffix`, whose drafts are shared.
        return Facts(speculation="private" if b"vllm:spec_decode_" in metrics else None)
