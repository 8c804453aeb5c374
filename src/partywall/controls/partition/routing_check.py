"""Find a router that sends a prompt to the replica which has seen it before, whatever its salt.

Each replica may honour the salt, and yet the replica that a tenant's guess reaches tells whether the guess was right.
"""

from partywall.controls.partition.core.salts import single_use_salt
from partywall.controls.partition.timing import QUICKER
from partywall.gateway.engine.canary import Canary, Sender, new_canary

# Over two replicas or more, a router that ignores prompts sends at least half of the repeats elsewhere. One that
# follows them reaches this many misses in under one check in 10,000, even if noise turns a tenth of its hits to misses.
_REPEATS, _MISSES = 60, 18
_ENDINGS, _ENDING_FACTOR, _CONFIRMATIONS = 8, 3, 2


async def follows_prompts(sender: Sender, words: int, is_counted: bool) -> bool:
    """A repeated canary of `words` words must be known to hit. `is_counted` says that the engine's counts showed it."""
    has_replicas = sender.engine.check_size.replicas > 1 or (is_counted and await _shows_replicas(sender, words))
    return has_replicas and await _keeps_repeats(sender, words, is_counted)


async def _keeps_repeats(sender: Sender, words: int, is_counted: bool) -> bool:
    hits = misses = 0
    while misses < _MISSES and hits <= _REPEATS - _MISSES:
        canary, salt = new_canary(words), single_use_salt()
        first, repeat = await sender.send(canary, salt), await sender.send(canary, salt)
        is_hit = repeat.counted if is_counted else repeat.seconds < QUICKER * first.seconds
        hits, misses = hits + is_hit, misses + (not is_hit)
    return misses < _MISSES


async def _shows_replicas(sender: Sender, words: int) -> bool:
    """Look for a router, which needs much of a prompt to match. A single engine finds a prefix whatever follows it."""
    more = min(_ENDING_FACTOR * words, sender.longest_words - words)
    for _ in range(_CONFIRMATIONS):
        if more < words or not await _loses_a_prefix(sender, new_canary(words), more):
            return False
    return True


async def _loses_a_prefix(sender: Sender, prefix: Canary, more: int) -> bool:
    async def is_found_before(words: int) -> bool:
        usage = (await sender.send(Canary(f"{prefix.text} {new_canary(words).text}", prefix.words + words), salt)).usage
        return bool(usage and (usage.cached or 0) >= prefix.words / 3)

    await sender.send(prefix, salt := single_use_salt())
    # An engine that reuses only whole prompts loses it before a short ending too.
    if not await is_found_before(1):
        return False
    for _ in range(_ENDINGS):
        if not await is_found_before(more):
            return True
    return False
