"""The true cost of a step on the stand-in device: an estimate for an H100 with an 8B model, not a measurement."""

BASE_MS = 1.1
FLOOR_MS = 5.8
TOKEN_MS = 0.0175
CONTEXT_MS = 4.15e-5
ATTENTION_MS = 8e-7
KV_TOKENS = 450_000
CONTEXT_TOKENS = 131_072

EXPERTS, EXPERTS_PER_TOKEN = 128, 8
SHARED_WEIGHTS_MS, ALL_EXPERTS_MS = 2.5, 17.0

GRAPH_SIZES = (1, 2, 4, *range(8, 256, 8), *range(256, 513, 16))
WITHOUT_A_GRAPH_MS = 4.0
MIXED_MS = 15.0
"""The least for a step with a chunk of a prompt, whose kernels the host starts one by one. It is an assumption."""


def step_ms(tokens, context=0, attention=0, chunks=0, *, experts=False, graphs=False, mixed_ms=MIXED_MS):
    """Of a step's new tokens, the tokens before them, the pairs of a new token and an earlier one, and its chunks."""
    base, weights = BASE_MS, FLOOR_MS
    if experts:
        touched = 1 - (1 - EXPERTS_PER_TOKEN / EXPERTS) ** tokens
        weights = SHARED_WEIGHTS_MS + ALL_EXPERTS_MS * touched
    if graphs and tokens > GRAPH_SIZES[-1]:
        base += WITHOUT_A_GRAPH_MS
    elif graphs:
        tokens = next(size for size in GRAPH_SIZES if size >= tokens)
    ms = base + max(weights, TOKEN_MS * tokens) + CONTEXT_MS * context + ATTENTION_MS * attention
    return max(ms, mixed_ms) if chunks else ms
