from partywall.gateway.engine.adapters.adapter import Adapter, Facts, Get


class Ollama(Adapter):
    unsupported = ("top_k", "min_p", "logit_bias", "ignore_eos", "min_tokens", "repetition_penalty")

    async def inspect(self, get: Get) -> Facts:
        return Facts(may_share_drafts=False)  # It has no drafter that learns from requests.
