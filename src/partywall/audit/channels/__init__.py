"""The channels. To add one, write its file and list it here."""

from partywall.audit.channels.arrival import Arrival
from partywall.audit.channels.batching import Batching
from partywall.audit.channels.cache import Cache
from partywall.audit.channels.cache_shapes import LowerTier, cache_shapes
from partywall.audit.channels.draft_pool import DraftPool
from partywall.audit.channels.eviction import Eviction
from partywall.audit.channels.grammar import Grammar
from partywall.audit.channels.load_shapes import FullServer, batching_shapes
from partywall.audit.channels.ordering import Ordering
from partywall.audit.channels.priority import Priority
from partywall.audit.channels.random_stream import RandomStream
from partywall.audit.channels.speculation import Speculation
from partywall.audit.channels.token_length import TokenLength
from partywall.audit.target.replicas import Survey
from partywall.audit.trial.experiment import Experiment, generating_route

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


def other_shapes(survey: Survey) -> list[Experiment]:
    """The screens and the sizings of all channels."""
    route = generating_route(survey.target)
    return [
        *cache_shapes(survey),
        *batching_shapes(survey),
        RandomStream(survey, route, "sampled-text"),
        LowerTier(survey, route, "lower-tier"),
        FullServer(survey, route, "full-server"),
    ]
