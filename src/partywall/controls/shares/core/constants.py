"""The constants of shares, in the order of `docs/shares-spec.md`.

An integer time is in microseconds. Any other time has its unit in its name.
"""

# The clock
SHORTEST_TICK_MS, BASES_PER_TICK, EMPTY_STEPS_PER_TICK = 5.0, 10, 2.5
SEQUENCES_PER_GRACE = 128
STEP_WITHOUT_A_TABLE = 1000
PACE_GROWTH = 1.1

# Credit
MOST_PASSES_BEHIND = 4
MOST_SPARE = 0.5
"""A share may spend this part of its income while it saves for a whole pass."""
FEWEST_TOKENS, FEWEST_BLOCKS = 16, 2

# Grammars
GRAMMARS_AT_ONCE = 32
"""So many of one tenant's requests with a grammar run at once, and one more joins in each step at most."""
GRAMMAR_SECONDS_PER_TOKEN, GRAMMAR_SECONDS_SAVED = 0.00015, 0.0003
GRAMMAR_BURST_SECONDS, GRAMMAR_PART_OF_TIME = 0.02, 0.25
"""Beyond their time per token, a tenant's grammars together get this burst of CPU time, and this part on average."""

# Messages
POLL_SECONDS, RESEND_SECONDS = 0.25, 0.1
TABLE_LEAD_SECONDS, LATE_TABLE_GRID = 0.5, 500_000
"""A new table starts at a stated time, so that its first step does not follow the engine's lag."""
ORDER_LIFETIME, TABLE_LAPSE = 30_000_000, 5_000_000
BUSY = 2.0
"""An API server takes this many times as long over a request while it streams."""
LONGEST_BACKLOG_SECONDS = 0.5
MOST_BYTES_PER_TOKEN = 16
USUAL_REQUEST_BYTES, LARGE_REQUEST_FACTOR = 128 << 10, 4
"""A larger request holds up only its own tenant's next one, for so many times the time that it takes."""
SETTLED_SECONDS = 0.05
"""A stream's start or end, or a slip, counts once it is surely past, however late the gateway has carried it out."""
CHUNK_TURNS, GRACES_OF_CHUNKS = 97, 2
CANARY_GRID_SECONDS, CANARY_SLACK_SECONDS = 0.05, 0.02

# Release
POOL_DELAY_SECONDS, SENSITIVE_DELAY_SECONDS, SENSITIVE_SPREAD_SECONDS = 0.0003, 0.0012, 0.004
"""The pool's writes come after the jitter buffer's own work, which follows every share's, and before all others."""
PAUSE_PATIENCE = 1_000_000
"""A pause waits this long for a few late replies, once the others are on time again."""

# Public events
DELAY_OUTCOMES = 64
"""A stall or a pause ends at one of 32 attempts (the last is years away), and the step before was late or was not."""
OUTAGE_GRID, SHORTEST_OUTAGE = 250_000, 1_000_000
OUTAGE_GROWTH, LONGEST_OUTAGE_STEP = 0.25, 60_000_000
"""After an outage's delay, its possible ends are apart by this part of its length so far, and by this at most."""
WATCH_SECONDS, SILENCE_SECONDS, LONGEST_FREEZE_SECONDS = 1.0, 2.0, 12.0
OFFSET_UNIT_SECONDS, OFFSETS, FASTEST_DRIFT = 0.002, 1 << 15, 500e-6
FREE_PART, SPARE_EVENTS, FEWEST_EVENTS, MOST_DOUBLINGS = 0.25, 3, 4, 32
QUIET_STRETCH, MOST_ADAPTATION, STRETCH_GROWTH = 30_000_000, 8, 4
ALLOWANCE_GROWTH, LATE_INTERVAL = 1.5, 600_000_000
SMALL_DELAY_ATTEMPTS = 6
"""These attempts span about 0.5 s of a GPU's steps. A longer delay is a pause, which no allowance should cover."""

# Decisions about one request
DISPATCH_ATTEMPTS = 32
"""The scheduler has this many attempts for a late request or hang-up. The last is months away."""
SLIP_ATTEMPTS, FIRST_SLIP_SECONDS, SLIP_GROWTH = 64, 0.1, 1.3
"""These set the times at which a reply that has slipped can end."""
SHORTEST_ENGINE_LIMIT_SECONDS = 1.0
"""A later refusal may come from one of the API server's time limits, which others' load can decide."""
