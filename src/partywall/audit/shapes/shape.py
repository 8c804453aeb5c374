"""Shapes: their switches, their names, and the request that each stands for."""

from collections.abc import Iterable
from typing import Any

from partywall.audit.shapes.content import Content
from partywall.audit.shapes.features import CONVERSING, FEATURES
from partywall.audit.target.caller import TimedCall
from partywall.audit.target.endpoint import Target
from partywall.wire.routes import DIALECTS, MODEL_ROUTES
from partywall.wire.shape import Json

Shape = frozenset[str]
AGE_SECONDS, REPEATS, MOST_MODELS, BRIEF_WORDS = 5.0, 4, 16, 128
MODELS = [f"model-{number}" for number in range(1, MOST_MODELS + 1)]
"""The switch `model-N` selects the Nth model in the server's list."""
CONDITIONS = {
    "plain": "a reply that is not streamed",
    "long": "a long request",
    "decoding": "a reply of several tokens",
    "middle": "another opening before the same text",
    "paraphrase": "nearly the same words",
    "repeated": f"a request that is sent {REPEATS} times",
    "aged": f"an idle gap of {AGE_SECONDS:g} s before the probe",
    "during": "a probe while the victim's request runs",
    "busy": "a prober with a request of its own running",
    "next-request": "a probe after the victim's request has ended",
    "most-tokens": "a prober that asks for as many tokens as it may",
}
SWITCHES = [*FEATURES, *MODEL_ROUTES, *MODELS, *CONDITIONS]
"""Where either of two switches would explain a leak, the earlier one in this list is blamed."""
IN_THE_PROMPT = Shape(name for name, feature in FEATURES.items() if feature.holds == "prompt")
_LONG_TEXTS = {"prompt", "system", "earlier-turn", "tools"}
_SHORT_TEXT_WORDS, _OPENING_WORDS, _WORDS_FOR_A_CHANGE, _WRITES_BEFORE_HANGING_UP = 36, 24, 40, 4


def in_order(shape: Iterable[str]) -> list[str]:
    return sorted(shape, key=SWITCHES.index)


def holders(shape: Shape) -> Shape:
    return Shape(name for name in shape if name in FEATURES and FEATURES[name].holds)


def name_of(shape: Shape) -> str:
    """The name leaves out `prompt` when the prompt alone holds the canary."""
    return "+".join(in_order(shape - {"prompt"} if holders(shape) == {"prompt"} else shape))


def shape_named(name: str) -> Shape | None:
    shape = Shape(name.split("+"))
    return None if shape.difference(SWITCHES) else shape if holders(shape) else shape | {"prompt"}


def route_of(shape: Shape, target: Target) -> str:
    return next((route for route in MODEL_ROUTES if route in shape), target.route)


def model_of(shape: Shape, target: Target) -> str:
    return next((model for switch, model in zip(MODELS, target.models, strict=False) if switch in shape), target.model)


def described(shape: Shape, target: Target) -> str:
    meanings = {name: feature.meaning for name, feature in FEATURES.items()} | CONDITIONS
    meanings |= {route: f"the {route} route" for route in MODEL_ROUTES}
    return ", ".join(meanings.get(name) or f"the model {model_of(shape, target)}" for name in in_order(shape))


def request_for(
    shape: Shape, target: Target, canary: str, words: int, question: str, offset: float = 0.0, *, is_probe: bool = False
) -> TimedCall:
    """`question` is the prompt if the canary is elsewhere. A cache trial has only one, so no router reveals the arm."""
    route, each = route_of(shape, target), _SHORT_TEXT_WORDS
    if "long" in shape:
        words = each = max(each, target.long_words // max(1, len(shape & _LONG_TEXTS)))
    content = Content(canary, route, shape, each)
    prompt = _varied(content.text("prompt", words), shape, target, is_probe) if "prompt" in shape else question
    fields: Json = {"model": model_of(shape, target)}
    for name in in_order(shape.intersection(FEATURES)):
        for field, value in FEATURES[name].fields(content).items() if route in FEATURES[name].routes else ():
            fields[field] = [*fields.get(field, ()), *value] if isinstance(value, list) else value
    turns = DIALECTS[route].prompt_field
    if route in CONVERSING and (turns in fields or content.said(prompt) != prompt):
        fields[turns] = [*fields.get(turns, ()), {"role": "user", "content": content.said(prompt)}]
    tokens = target.settings.output_tokens if "decoding" in shape else 1
    asks_for_most = is_probe and "most-tokens" in shape
    stream: dict[str, Any] = {"stream": False} if "plain" in shape else {}
    call = target.call(route, prompt, target.most_tokens if asks_for_most else tokens, offset, **stream)
    return TimedCall(route, call.body | fields, offset, _WRITES_BEFORE_HANGING_UP if asks_for_most else None)


def _varied(prompt: str, shape: Shape, target: Target, is_probe: bool) -> str:
    if "paraphrase" in shape and is_probe:
        words = prompt.split(" ")
        # The first word is changed too, so that the two prompts share no prefix.
        words[::_WORDS_FOR_A_CHANGE] = (target.text(1) for _ in words[::_WORDS_FOR_A_CHANGE])
        prompt = " ".join(words)
    if "middle" in shape:
        prompt = f"{target.text(_OPENING_WORDS + target.rng.randrange(_OPENING_WORDS))}\n\n{prompt}"
    return prompt
