from partywall.gateway.engine.adapters.adapter import Adapter


class Ollama(Adapter):
    unsupported = ("top_k", "min_p", "logit_bias", "ignore_eos", "min_tokens", "repetition_penalty")
