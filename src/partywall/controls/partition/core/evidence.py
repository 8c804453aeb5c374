"""How much checking it takes before a partition is believed.

Invariant: one check opens a backend that ignores the partition with a chance under `RISK`.
"""

import math
from itertools import count

RISK = 1e-6
# These payoffs suit a bet that nearly always wins when it should. Under a fair coin, its wealth is a martingale.
_WIN, _LOSS = math.log2(1.9), math.log2(0.1)


def partitions_needed(replicas: int) -> int:
    """Returns how many partitions must send a text so that one leaky replica gets it twice under uniform routing."""
    if replicas == 1:
        return 2
    miss = 1 - 1 / replicas
    return next(sent for sent in count(2) if miss**sent + sent * (1 - miss) * miss ** (sent - 1) <= RISK)


def texts_needed(replicas: int) -> int:
    """Returns how many texts it takes for one to reach a single leaky replica, if routing follows the text."""
    return 1 if replicas == 1 else math.ceil(math.log(RISK) / math.log(1 - 1 / replicas))


def evidence_needed(replicas: int) -> float:
    """The evidence is in bits. Routing by salt lets other partitions miss once per replica, which proves nothing."""
    return -math.log2(RISK) + _WIN * (replicas - 1)


class Bet:
    """Bets that a given one of two requests, sent in random order, is clearly the quicker.

    If the two are alike to the engine, each round is at best a fair coin, whatever the noise and the routing.
    By Ville's inequality the evidence then ever reaches b bits with a chance of 2^-b at most.
    """

    def __init__(self) -> None:
        self.evidence = 0.0

    def settle(self, won: bool) -> None:
        self.evidence += _WIN if won else _LOSS
