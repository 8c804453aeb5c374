"""Choose the groups of shapes to screen, from what a server offers."""

import random
from collections.abc import Iterator
from typing import NamedTuple

from partywall.audit.shapes.offer import Offer
from partywall.audit.shapes.shape import MODELS, Shape, in_order, route_of
from partywall.wire.routes import DIALECTS

_PARTS, _HALVES, _LOAD_PARTS = 6, 2, 3
_LIGHT = Shape(["prompt", "greedy"])
_STREAMING = (Shape(), Shape(["plain"]))


class Group(NamedTuple):
    """A group's shapes share each trial and its secret, so that none can mask another."""

    name: str
    meaning: str
    shapes: list[Shape]


def reuse_groups(offer: Offer, rng: random.Random) -> list[Group]:
    """Choose the cache screens. The first two have one shape each, to find the smallest cache and smallest saving."""
    whole = _whole(offer) | {"decoding"}
    both = [whole | streaming for streaming in _STREAMING]
    light = [_LIGHT | cell for cell in _cells(offer) if cell]
    light += [_LIGHT, Shape(["prompt", "middle"]), Shape(["prompt", "paraphrase"])]
    # A feature can also switch a cache off.
    partial = [*_all_but_a_part(whole, _PARTS, rng), *_halves(whole, rng)]
    partial = [shape | _STREAMING[number % 2] for number, shape in enumerate(partial)]
    groups = [
        Group("everything", "a long request with every feature", [whole | {"long"}]),
        Group("busy", "a plain request, while the prober has one of its own running", [Shape(["prompt", "busy"])]),
        Group("routes", "every feature, on each route and model", [*_everywhere(offer)[1:]]),
        Group("few-features", "requests with few features, on each route and model", light),
        Group("some-features", "requests with a random part of the features", partial),
        Group("during", "every feature, while the victim's request runs", [each | {"during"} for each in both]),
        Group("aged", "every feature, sent often, and an idle gap", [each | {"aged", "repeated"} for each in both]),
    ]
    return [part for group in groups for part in _split(group, offer.at_once)]


def groups_beside_the_prompt(offer: Offer) -> list[Group]:
    """Choose a short search for the other caches of a server whose prefix cache is already known to leak."""
    first, *others = [request for requests in offer.largest.values() for request in requests] or [Shape()]
    routes = Group("routes", "every feature beside the prompt, on each route and model", others)
    return [Group("everything", "every feature beside the prompt", [first | {"long"}]), *_split(routes, _PARTS)]


def load_groups(offer: Offer, rng: random.Random) -> list[Group]:
    """Choose the screens for resources that running requests hold. A trial sends its shapes one after another."""
    whole = _whole(offer) | {"decoding"}
    others = [*_all_but_a_part(whole, _LOAD_PARTS, rng), Shape(["decoding"]), Shape(["most-tokens", "decoding"])]
    later = [Shape(["next-request", "prompt"]), whole - {"prompt"} | {"next-request"}]
    groups = [
        Group("routes", "load with every feature, on each route and model", _everywhere(offer)),
        Group("some-features", "load with a part of the features, and a probe that asks for the most tokens", others),
        Group("later", "load that shows in the prober's next request", later),
    ]
    return [part for group in groups for part in _split(group, 2 * len(DIALECTS) if offer.at_once > 1 else 1)]


def _whole(offer: Offer) -> Shape:
    return next(iter(offer.largest.get(Shape(), ())), Shape(["prompt"]))


def _cells(offer: Offer) -> list[Shape]:
    """List each route and model, streamed or not. Only the main route and the main model are listed both ways."""
    cells = []
    for cell in offer.largest:
        route = route_of(cell, offer.target)
        places = [list(DIALECTS).index(route), *(number for number, model in enumerate(MODELS) if model in cell)]
        if not (DIALECTS[route].limit_field and offer.target.settings.stream):
            cells.append(cell)
        else:
            cells += [cell | each for each in (_STREAMING if len(cell) < 2 else [_STREAMING[sum(places) % 2]])]
    return cells


def _everywhere(offer: Offer) -> list[Shape]:
    """List the largest request of each cell, then the requests with left-over features, in one kind of reply only."""
    first = [cell | offer.largest[cell - {"plain"}][0] for cell in _cells(offer) if offer.largest[cell - {"plain"}]]
    others = [request for requests in offer.largest.values() for request in requests[1:]]
    return [shape | {"decoding"} for shape in first + others]


def _all_but_a_part(whole: Shape, parts: int, rng: random.Random) -> list[Shape]:
    switches = rng.sample(in_order(whole), len(whole))
    return [whole.difference(switches[part::parts]) for part in range(parts)]


def _halves(whole: Shape, rng: random.Random) -> Iterator[Shape]:
    for _ in range(_HALVES):
        yield from _all_but_a_part(whole, 2, rng)


def _split(group: Group, most: int) -> list[Group]:
    count = -(-len(group.shapes) // most)
    parts = [group._replace(name=f"{group.name}-{n + 1}", shapes=group.shapes[n::count]) for n in range(count)]
    return [group] if count == 1 else parts
