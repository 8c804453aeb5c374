"""A second cache tier that ignores salts, and that only one shape of request reaches."""

from collections import Counter, deque
from typing import Literal

from partywall.net.clock import now
from partywall.sim.model import tokenize
from partywall.wire.dialect import dig, objects
from partywall.wire.shape import Json

Shape = Literal["system", "tools", "earlier_turn", "middle", "paraphrase", "second_use", "late", "long", "evicted"]
FIRST_TIER_TOKENS = 2000
_SHORTEST, _LONG, _LATE_SECONDS = 32, 1024, 2.0
_SIMILAR, _KEPT = 0.9, 64


class Tier:
    def __init__(self, shape: Shape, is_sealed: bool) -> None:
        """With `is_sealed`, each key has entries of its own."""
        self._shape, self._is_sealed = shape, is_sealed
        self._uses: Counter[tuple[str, str]] = Counter()
        self._stored: dict[tuple[str, str], tuple[float, int]] = {}
        self._recent: deque[tuple[str, set[str]]] = deque(maxlen=_KEPT)
        self.tokens = 0

    def reused(self, key: str, body: Json, prompt: str) -> int:
        """Returns how many of the request's tokens the tier holds, and then stores the request."""
        entry = owner, text = key if self._is_sealed else "", self._part(body, prompt)
        tokens, words = len(tokenize(text)), set(text.split())
        self.tokens += tokens
        self._uses[entry] += 1
        since, tokens_then = self._stored.setdefault(entry, (now(), self.tokens))
        conditions = {
            "second_use": self._uses[entry] > 2,
            "late": now() - since > _LATE_SECONDS,
            "long": self._uses[entry] > 1 and tokens >= _LONG,
            "evicted": self.tokens - tokens_then > FIRST_TIER_TOKENS,
            "paraphrase": any(
                who == owner and len(words & other) > _SIMILAR * len(words) for who, other in self._recent
            ),
        }
        self._recent.append((owner, words))
        is_hit = conditions.get(self._shape, self._uses[entry] > 1)
        return tokens if is_hit and tokens >= _SHORTEST else 0

    def _part(self, body: Json, prompt: str) -> str:
        by_role = {turn.get("role"): str(turn.get("content")) for turn in objects(body.get("messages"))}
        parts = {
            "system": by_role.get("system", ""),
            "earlier_turn": by_role.get("assistant", ""),
            "tools": "".join(str(dig(tool, "function", "description") or "") for tool in objects(body.get("tools"))),
            "middle": "".join(prompt.split("\n\n")[1:2]),
        }
        return parts.get(self._shape, prompt)
