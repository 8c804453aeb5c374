"""The channels. To add one, write its file and list it here."""

from partywall.audit.channels.arrival import Arrival
from partywall.audit.channels.batching import Batching, LoadLengths
from partywall.audit.channels.cache import Cache, CacheLengths
from partywall.audit.channels.draft_pool import DraftPool
from partywall.audit.channels.eviction import Eviction, LowerTier
from partywall.audit.channels.numerics import Numerics
from partywall.audit.channels.ordering import Ordering
from partywall.audit.channels.priority import FullServer, Priority
from partywall.audit.channels.random_stream import RandomStream
from partywall.audit.channels.resource import Resource
from partywall.audit.channels.reuse import Grammar, Reuse
from partywall.audit.channels.speculation import Speculation
from partywall.audit.channels.token_length import TokenLength
from partywall.audit.shapes.shape import shape_named
from partywall.audit.target.replicas import Survey
from partywall.audit.trial.experiment import Experiment

_ALL: list[type[Experiment]] = [
    Cache,
    Batching,
    Arrival,
    Numerics,
    Priority,
    Ordering,
    Speculation,
    TokenLength,
    DraftPool,
    Eviction,
    Grammar,
]
CHANNELS = {experiment.channel: experiment for experiment in _ALL}
SHAPED: dict[str, type[Reuse | Resource]] = {
    "cache": Reuse,
    "grammar": Reuse,
    "batching": Resource,
    "arrival": Resource,
}


def screens_and_sizings(survey: Survey) -> list[Experiment]:
    """Returns the screens and sizings that are not a shape of request, and so need a method of their own."""
    route = survey.target.route
    return [
        RandomStream(survey, route, "sampled-text"),
        LowerTier(survey, route, "lower-tier"),
        FullServer(survey, route, "full-server"),
        CacheLengths(survey, route, "levels"),
        LoadLengths(survey, route, "levels"),
    ]


def for_a_shape(survey: Survey, name: str) -> Experiment | None:
    """Returns the experiment for a name such as `cache/system+plain`, or None if the name is not of a shape."""
    channel, _, variant = name.partition("/")
    if channel not in SHAPED or not (shape := shape_named(variant)):
        return None
    experiment = SHAPED[channel].of_one(survey, channel, shape)
    experiment.variant = variant
    return experiment
