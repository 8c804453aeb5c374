"""llama.cpp has no salt. A partition is a slot, and a slot changes hands with reuse turned off."""

import msgspec

from partywall.gateway.engine.adapters.adapter import Adapter, CanaryStep, Facts, Get, Pin, Speculation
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

    async def inspect(self, get: Get) -> Facts:
        total = count(object_or_empty(await get("/props") or b"").get("total_slots"))
        try:
            slots = objects(msgspec.json.decode(await get("/slots") or b"[]"))
        except msgspec.DecodeError:
            slots = []
        kinds = ",".join(str(dig(slot, "params", "speculative.types")) for slot in slots).replace("_", "-")
        speculation: Speculation | None = "private" if any(slot.get("speculative") for slot in slots) else None
        return Facts(total, "shared_pool" if any(kind in kinds for kind in _SHARED_DRAFTS) else speculation)

    def partition(self, request: Json, dialect: Dialect, salt: str | None, pin: Pin | None) -> None:
        if "repetition_penalty" in request:
            request["repeat_penalty"] = request.pop("repetition_penalty")
        if pin:
            request["id_slot"], request["cache_prompt"] = pin

    def canary_steps(self, slots: int) -> list[CanaryStep]:
        own, other = slots - 1, slots - 2
        plant, repeat = CanaryStep(0, 0, slot=own), CanaryStep(0, 0, "hit", own)
        hand_over = CanaryStep(1, 0, "miss", own)
        if slots == 1:
            return [plant, repeat, hand_over]
        return [
            plant,
            CanaryStep(1, 0, "miss", other, force_reuse=True),
            # With unified KV, the other's request has just cleared this slot.
            repeat,
            hand_over,
            # Displace a prompt into the host cache, if there is one, and look for it from another slot.
            CanaryStep(0, 1, slot=own),
            CanaryStep(0, 2, slot=own),
            CanaryStep(1, 1, "miss", other, force_reuse=True),
        ]
