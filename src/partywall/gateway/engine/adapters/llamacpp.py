"""llama.cpp has no salt. A partition is a slot, and a slot changes hands with reuse turned off."""

import msgspec

from partywall.gateway.engine.adapters.adapter import Adapter, Facts, Get, Pin, Speculation
from partywall.gateway.engine.health import Finding
from partywall.wire.dialect import Dialect, count, dig, objects
from partywall.wire.shape import Json, object_or_empty

# The last three keep drafts in a slot from one request to the next, and so from one owner to the next.
_SHARED_DRAFTS = ("ngram-mod", "ngram-cache", "ngram-map-k", "ngram-map-k4v")


class LlamaCpp(Adapter):
    unsupported = ("min_tokens",)
    # A plain request can run to its end after we hang up.
    streams_upstream = ("chat", "completions", "responses")
    resumes = {"completions": {}, "chat": {}}
    trims_continued_chat = False
    one_token_per_event = True
    advice = "start llama-server with `-np N --cache-ram 0 --no-kv-unified --no-cache-idle-slots`"

    def advice_on(self, finding: Finding) -> str:
        if finding is Finding.NO_REUSE:
            return f"{self.advice}, and point `url` at one server, not at a balancer"
        return super().advice_on(finding)

    async def inspect(self, get: Get) -> Facts:
        props = object_or_empty(await get("/props") or b"")
        try:
            slots = objects(msgspec.json.decode(await get("/slots") or b"[]"))
        except msgspec.DecodeError:
            slots = []
        kinds = ",".join(str(dig(slot, "params", "speculative.types")) for slot in slots).replace("_", "-")
        speculation: Speculation | None = "none" if slots else None
        if any(kind in kinds for kind in _SHARED_DRAFTS):
            speculation = "shared_pool"
        elif any(slot.get("speculative") for slot in slots):
            speculation = "private"
        context = count(dig(props, "default_generation_settings", "n_ctx"))
        # A slot names its kind of speculation only once it has been used.
        is_named = any(dig(slot, "params", "speculative.types") for slot in slots)
        may_share = not (speculation == "none" or (speculation == "private" and is_named))
        return Facts(count(props.get("total_slots")), speculation, may_share, context_tokens=context)

    def partition(self, request: Json, dialect: Dialect, salt: str | None, pin: Pin | None) -> None:
        if "repetition_penalty" in request:
            request["repeat_penalty"] = request.pop("repetition_penalty")
        if pin:
            request["id_slot"], request["cache_prompt"] = pin
