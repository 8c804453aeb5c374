"""Size the canary, and tell a cache hit from a miss."""

from partywall.audit.target.caller import Transcript
from partywall.audit.target.endpoint import RateLimitedError, RejectedError, Target, UnavailableError

# The usual canary fills two of vLLM's 128-token CPU blocks, and more than one of LMCache's 256-token chunks.
USUAL_TOKENS = 320
_SMALLEST_TOKENS = 32
_LARGEST_TOKENS = 5200
_HIT_RATIO, CLEAR_HIT_RATIO = 0.85, 0.65


def is_quicker(repeat: Transcript, fresh: Transcript, ratio: float = _HIT_RATIO) -> bool:
    return repeat.first_token_seconds < ratio * fresh.first_token_seconds


def looks_cached(repeat: Transcript, fresh: Transcript, tokens: int, ratio: float = _HIT_RATIO) -> bool:
    """Compare a repeated prompt with a new one of its length: by the server's count, or else by the clock."""
    counted = repeat.figures.get("cached_tokens", 0) - fresh.figures.get("cached_tokens", 0)
    return counted >= tokens / 3 or is_quicker(repeat, fresh, ratio)


async def fitting_size(target: Target, route: str) -> int:
    """Returns the canary's size: the requested one, or else the usual one, halved until the server accepts it."""
    if asked := target.settings.prompt_tokens:
        await target.must_serve("victim", target.call(route, target.text(asked)))
        return asked
    tokens = USUAL_TOKENS
    while True:
        try:
            # The test prompt is longer, since other canaries of this length may have more bytes, and replies follow.
            await target.must_serve("victim", target.call(route, target.text(tokens * 9 // 8)))
        except (RateLimitedError, UnavailableError):
            raise
        except RejectedError:
            if (tokens := tokens // 2) < _SMALLEST_TOKENS:
                raise
        else:
            return tokens


def sizes_to_try(target: Target, first: int) -> list[int]:
    """List doubling sizes from `first`, since a cache with large blocks is hit only by a longer canary."""
    sizes = [first]
    if not (target.settings.prompt_tokens or target.settings.expect_no_reuse):
        largest = min(_LARGEST_TOKENS, (target.context_tokens or _LARGEST_TOKENS) * 0.85)
        while 2 * sizes[-1] <= largest:
            sizes.append(2 * sizes[-1])
    return sizes
