"""Check a partition by salt or by secret prefix, however requests are routed behind the backend's URL."""

from partywall.controls.partition.core.evidence import evidence_needed, partitions_needed, texts_needed
from partywall.controls.partition.core.salts import single_use_salt
from partywall.controls.partition.routing_check import follows_prompts
from partywall.controls.partition.timing import QUICKER, TimingCheck
from partywall.gateway.engine.canary import BYTES_PER_WORD, FEWEST_WORDS, Canary, Sender, new_canary
from partywall.gateway.engine.health import Finding
from partywall.gateway.refusal import Refusal

UNDECLARED_REPLICAS = 8
_USUAL_WORDS = 300
# Where no reuse is expected, no hit can confirm that the canary was long enough, so it starts longer.
_WORDS_WITHOUT_REUSE = 2400
_MOST_WORDS_FOR_A_HIT = 4800
_GROWTH = 4
_HITS_IN_A_ROW = 3
_SENDS_PER_REPLICA = 8
# An open route is checked only for leaks, which needs no proof against luck.
_ROUTINE_EVIDENCE = 3.0
_SLOW_SECONDS = 2.0
_SUSPICIOUSLY_QUICK = 0.6
# A second tier keeps chunks of hundreds of tokens.
_WORDS_FOR_A_TIER, _FLOOD_FACTOR = 1200, 1.25


class SaltCheck:
    def __init__(self, sender: Sender, opening: bool) -> None:
        self._sender, self._opening = sender, opening
        self._declared = self._replicas = sender.engine.check_size.replicas
        self._most_replicas = max(UNDECLARED_REPLICAS, self._declared * sender.engine.ranks)
        self._bets = 0
        self._is_counted = False
        self.words = 0
        """This is the length of the longest prompt that passed."""

    async def run(self) -> Finding:
        # Other processes' canaries would disturb the timings, and each doubt takes many more canaries to settle.
        # Under shares the scheduler counts every hit, and the store must not decide when a canary runs.
        if self._sender.engine.plan.has_shares or not self._opening:
            return await self._check()
        async with self._sender.alone():
            return await self._check()

    async def try_second_tier(self, first_tier_tokens: int) -> Finding:
        """Call this after `run`. It floods the first tier, since a second may store a prompt only on its eviction."""
        flood = int(_FLOOD_FACTOR * first_tier_tokens * self._declared)
        async with self._sender.alone():
            result = await self._try(new_canary(min(self.words, _WORDS_FOR_A_TIER)), flood)
        finding = result[0] if result else Finding.UNCLEAR
        return Finding.LEAKS_IN_A_TIER if finding.event == "leak" else finding

    async def _check(self) -> Finding:
        sender = self._sender
        most = min(sender.most_words, _MOST_WORDS_FOR_A_HIT)
        words = min(most, _USUAL_WORDS if sender.expects_reuse else _WORDS_WITHOUT_REUSE)
        finding = None
        while finding is None or (finding is Finding.NO_REUSE and words < most):
            words = min(most, words * _GROWTH) if finding else words
            try:
                finding = await self._judge(new_canary(words))
            except Refusal as refusal:
                if finding and refusal.status < 500:
                    return finding
                if refusal.status != 400 or words < 2 * FEWEST_WORDS:
                    raise
                most = words = words // 2
        self.words = words
        if finding is not Finding.PASSED or not sender.expects_reuse:
            return finding
        # This runs before the long canaries, which would leave a router favouring one replica for a while.
        is_followed = self._may_follow_prompts and await follows_prompts(sender, words, self._is_counted)
        for role in sender.other_roles if self._opening else ():
            if (result := await self._try(new_canary(words, role=role))) and result[0] is not Finding.PASSED:
                return Finding.LEAKS if result[0] is Finding.LEAKS_WHEN_LARGE else result[0]
        finding = await self._try_larger()
        return Finding.FOLLOWS_PROMPTS if is_followed and finding is Finding.PASSED else finding

    @property
    def _may_follow_prompts(self) -> bool:
        """The marks of shares show that there is one engine, and a secret prefix leaves a router nothing to match."""
        config = self._sender.engine.config
        return self._opening and not (config.router_follows or config.control or config.secret_prefix)

    async def _judge(self, canary: Canary) -> Finding:
        salt = single_use_salt()
        hit, counted = await self._plant(canary, salt)
        self._is_counted = counted
        if not self._sender.expects_reuse:
            return Finding.LEAKS if counted else await TimingCheck(self._sender, canary, salt).look_for_a_leak()
        if counted:
            return Finding.LEAKS if await self._counts_show_a_leak(canary) else Finding.PASSED
        if not hit:
            return Finding.NO_REUSE
        # Each try at another length may use half of the risk that is left.
        self._bets += 1
        needed = evidence_needed(self._most_replicas) + self._bets if self._opening else _ROUTINE_EVIDENCE
        finding = await TimingCheck(self._sender, canary, salt).judge(needed)
        if finding is Finding.PASSED and self._opening:
            # Where routing follows the salt, the partition may only have had the quickest replica.
            return await TimingCheck(self._sender, canary, salt).look_for_a_leak()
        return finding

    async def _plant(self, canary: Canary, salt: str) -> tuple[bool, bool]:
        """Send the canary until it surely hits. Returns whether it hit, and whether the engine's counts showed that."""
        readings = [await self._sender.send(canary, salt)]
        hits: list[bool] = []
        while hits[-_HITS_IN_A_ROW:] != [True] * _HITS_IN_A_ROW:
            # With one more request than there are replicas, some replica must get two.
            if len(hits) >= self._most_replicas * (_SENDS_PER_REPLICA if any(hits) else 1):
                break
            readings.append(await self._sender.send(canary, salt))
            counted = any(reading.counted for reading in readings)
            hits = [each.counted if counted else each.seconds < QUICKER * readings[0].seconds for each in readings[1:]]
        if counted:
            # Each replica misses once.
            self._replicas = max(self._declared, min(self._most_replicas, 1 + hits.count(False)))
        return any(hits), counted

    async def _counts_show_a_leak(self, canary: Canary) -> bool:
        """Each request comes from a new partition. It probes the cache, and plants the canary for the next request."""
        partitions = max(self._most_replicas, partitions_needed(self._replicas) if self._opening else 0)
        if await self._any_hit(canary, partitions):
            return True
        for _ in range(texts_needed(self._declared) - 1 if self._opening else 0):
            if await self._any_hit(new_canary(canary.words), 2):
                return True
        return False

    async def _any_hit(self, canary: Canary, partitions: int) -> bool:
        for _ in range(partitions):
            if (await self._sender.send(canary, single_use_salt())).counted:
                return True
        return False

    async def _try_larger(self) -> Finding:
        """A proxy or an engine may lose the salt only on large bodies, or on long prompts."""
        padding = self._sender.most_padding
        while padding > self.words * BYTES_PER_WORD:
            if (result := await self._try(new_canary(self.words, padding))) is not None:
                if result[0] is not Finding.PASSED:
                    return result[0]
                break
            padding //= 2
        most = self._sender.longest_words
        while self._opening and self.words < most:
            words = min(most, self.words * _GROWTH)
            if (result := await self._try(new_canary(words))) is None:
                most = words * 2 // 3
            elif result[0] is not Finding.PASSED:
                return result[0]
            else:
                self.words = words
                most = words if result[1] > _SLOW_SECONDS else most
        return Finding.PASSED

    async def _try(self, canary: Canary, flood: int = 0) -> tuple[Finding, float] | None:
        """Returns the finding and the seconds that a miss took, or None if the engine refuses so large a canary.

        `flood` is the number of other tokens to send between planting the canary and looking for it.
        """
        salt = single_use_salt()
        try:
            first = await self._sender.send(canary, salt)
            if self._opening and not canary.padding:
                await self._sender.send(canary, salt)  # A tier may take a prompt in only on its second use.
            while flood > 0:
                usage = (await self._sender.send(new_canary(self.words), salt)).usage
                flood -= max(self.words, usage.prompt if usage else 0)
            others = []
            for _ in range(self._replicas):
                others.append(await self._sender.send(canary, single_use_salt()))
                if others[-1].counted:
                    return Finding.LEAKS_WHEN_LARGE, first.seconds
        except Refusal as refusal:
            if refusal.status >= 500:
                raise
            return None
        finding = Finding.PASSED
        is_counted = self._sender.engine.plan.has_shares and first.usage and first.usage.cached is not None
        if not is_counted and min(reading.seconds for reading in others) < _SUSPICIOUSLY_QUICK * first.seconds:
            finding = await TimingCheck(self._sender, canary, salt).look_for_a_leak()
        return Finding.LEAKS_WHEN_LARGE if finding is Finding.LEAKS else finding, first.seconds
