"""Size the canary, and tell a cache hit from a miss."""

from partywall.audit.caller import Outcome
from partywall.audit.target import RejectedError, Target

# Two of vLLM's 128-token CPU blocks, and more than one of LMCache's 256-token chunks.
USUAL_TOKENS = 320
_SMALLEST_TOKENS = 32
_LARGEST_TOKENS = 5200
_HIT_RATIO = 0.85


def looks_cached(repeat: Outcome, fresh: Outcome, tokens: int) -> bool:
    """Compare a repeated prompt with a new one of its length: by the server's count, or else by the clock."""
    counted = repeat.figures.get("cached_tokens", 0) - fresh.figures.get("cached_tokens", 0)
    return counted >= tokens / 3 or repeat.first_token_seconds < _HIT_RATIO * fresh.first_token_seconds


async def fitting_size(target: Target, route: str) -> int:
    """The requested or usual size, halved until the server takes it."""
    if asked := target.settings.prompt_tokens:
        await target.must_serve("victim", target.call(route, target.text(asked)))
        return asked
    tokens = USUAL_TOKENS
    while True:
        try:
            # With room to spare: other canaries of this length have more bytes, and replies follow them.
            await target.must_serve("victim", target.call(route, target.text(tokens * 9 // 8)))
        except RejectedError:
            if (tokens := tokens // 2) < _SMALLEST_TOKENS:
                raise
        else:
            return tokens


async def hitting_size(target: Target, route: str, repeat_route: str) -> int:
    """Grow the canary until the victim's own repeat is seen to hit. If it never is, the control will say so."""
    first = tokens = await fitting_size(target, route)
    if target.settings.prompt_tokens or target.settings.expect_no_reuse:
        return first
    try:
        while not all([await _repeat_hits(target, route, repeat_route, tokens) for _ in range(2)]):
            tokens *= 2
            if tokens > min(_LARGEST_TOKENS, (target.context_tokens or _LARGEST_TOKENS) * 0.85):
                return first
    except RejectedError:
        return first
    return tokens


async def _repeat_hits(target: Target, route: str, repeat_route: str, tokens: int) -> bool:
    canary = target.text(tokens)
    await target.must_serve("victim", target.call(route, canary))
    repeat = await target.must_serve("victim", target.call(repeat_route, canary))
    return looks_cached(
        repeat, await target.must_serve("victim", target.call(repeat_route, target.text(tokens))), tokens
    )
