"""How fast a share runs: the scheduler's own rule of credit, applied to a request that never ends."""

from partywall.controls.shares.core.clock import Income
from partywall.controls.shares.core.credit import Credit, Grant, Tariff, Wants
from partywall.controls.shares.core.phases import Phases
from partywall.controls.shares.core.step_cost import Work, work_of
from partywall.controls.shares.core.table import POOL, Table

CONTEXT = 2000
TOO_SLOW_MS = 50.0
"""A share is too slow if each token of a reply takes longer. `cost --timely-token-ms` has the same default."""
_BUSY_POOL = work_of([(1, CONTEXT)] * 16)
_LONGEST_CHUNK, _PASSES, _MOST_STEPS = 2048, 40, 20_000


def token_ms(table: Table, name: str, pool: Work) -> float:
    """Returns the time between two tokens of a lone reply, while the pool has that work in every step."""
    return _ms_a_token(table, name, pool, 1, CONTEXT)


def prompt_tokens_a_second(table: Table, name: str, pool: Work) -> float:
    return 1000 / _ms_a_token(table, name, pool, _LONGEST_CHUNK, CONTEXT // 2)


def added_reading_seconds(table: Table, name: str, has_pool: bool, tokens: int) -> float:
    """Returns how much longer than stock vLLM this share takes to read a prompt of so many tokens."""
    pool = _BUSY_POOL if has_pool and name != POOL else Work()
    own = tokens * _ms_a_token(table, name, pool, min(tokens, _LONGEST_CHUNK), tokens // 2)
    return max(0.0, own - table.cost.of(work_of([(tokens, 0)]))) / 1000


def describe_speed(table: Table, name: str, has_pool: bool) -> str:
    pool = _BUSY_POOL if has_pool else Work()
    text = f"a token every {token_ms(table, name, pool):.0f} ms"
    if has_pool and name != POOL and not table.tick:
        text += f" while the pool is busy, and every {token_ms(table, name, Work()):.0f} ms while the pool is idle"
    reading = f"{prompt_tokens_a_second(table, name, pool):,.0f} prompt tokens a second"
    return f"{text}; it reads {reading} (both at a context of {CONTEXT:,} tokens)"


def slowness(table: Table, name: str, has_pool: bool) -> str | None:
    """Returns advice if this share is too slow to use and its engine is not, and otherwise None."""
    pool = _BUSY_POOL if has_pool else Work()
    ms, stock = token_ms(table, name, pool), table.cost.of(work_of([(1, CONTEXT)]))
    if ms <= max(TOO_SLOW_MS, 2 * stock):
        return None
    cure = "Give it a larger `share`, or a private replica" if has_pool else "Put fewer shares on this replica"
    text = f"This share is too slow for chat: a token takes {ms:.0f} ms, {ms / stock:.0f} times stock vLLM's. {cure}."
    if not table.joined:
        joined = token_ms(table._replace(joined=True), name, pool)
        text += f" With batch-invariant kernels of the same speed, a token would take {joined:.0f} ms."
    return text


def _ms_a_token(table: Table, name: str, pool: Work, wanted: int, before: int) -> float:
    if name not in table.parts:
        return table.length(work_of([(wanted, before)])) / 1000 / wanted
    credit, tariff, span = Credit(name, Phases(table)), Tariff.of(table, name, pool), table.span(pool)
    steps, tokens = [0], [0]
    for step in range(1, _MOST_STEPS):
        income = Income(step * span, span)
        if granted := credit.grant(income, tariff, Wants([(wanted, before, 1)]), Grant(wanted, 1)).tokens:
            credit.spend(income, tariff.price(work_of([(granted, before)])))
            steps.append(step)
            tokens.append(granted)
        if len(steps) > 2 * _PASSES:
            break
    # Only the second half is timed, since the first passes spend the share's saved credit.
    half = len(steps) // 2
    return table.length(pool) / 1000 * (step - steps[half]) / max(1, sum(tokens[half + 1 :]))
