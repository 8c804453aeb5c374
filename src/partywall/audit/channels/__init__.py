"""The channels. To add one, write its file and list it here."""

from partywall.audit.channels.arrival import Arrival
from partywall.audit.channels.batching import Batching
from partywall.audit.channels.cache import Cache
from partywall.audit.channels.draft_pool import DraftPool
from partywall.audit.channels.eviction import Eviction
from partywall.audit.channels.grammar import Grammar
from partywall.audit.channels.ordering import Ordering
from partywall.audit.channels.priority import Priority
from partywall.audit.channels.speculation import Speculation
from partywall.audit.channels.token_length import TokenLength
from partywall.audit.trial.experiment import Experiment

_ALL: list[type[Experiment]] = [
    Cache,
    Batching,
    Arrival,
    Priority,
    Ordering,
    Speculation,
    TokenLength,
    DraftPool,
    Eviction,
    Grammar,
]
CHANNELS = {experiment.channel: experiment for experiment in _ALL}
