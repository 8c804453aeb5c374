"""The small value types of a policy."""

import math
import re
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, WithJsonSchema

_SECONDS = {"ms": 0.001, "s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}
_DURATION = r"(\d+(?:\.\d+)?) ?(ms|s|min|m|h|d)"
_PERCENT = r"(\d+(?:\.\d+)?) ?%"
NAME_PATTERN = r"^\w[\w.@-]{0,99}$"
_LONGEST = 400 * 86400


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True)


def _seconds(value: Any) -> float:
    if not (isinstance(value, str) and (match := re.fullmatch(_DURATION, value.strip(), re.ASCII))):
        raise ValueError("must be a duration with its unit, such as 50ms, 5s, 10m, 1h or 1d")
    if (seconds := float(match[1]) * _SECONDS[match[2]]) > _LONGEST:
        raise ValueError("must be at most 400d")
    return seconds


def _positive_seconds(value: Any) -> float:
    if (seconds := _seconds(value)) < 0.001:
        raise ValueError("must be at least 1ms")
    return seconds


def _fraction(value: Any) -> float:
    if not (isinstance(value, str) and (match := re.fullmatch(_PERCENT, value.strip(), re.ASCII))):
        raise ValueError("must be a percentage, such as 10%")
    if not 0.1 <= float(match[1]) < 100:
        raise ValueError("must be at least 0.1% and less than 100%")
    return float(match[1]) / 100


def _not_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("must be a number")
    return value


def _field_path(value: str) -> str:
    # List indices are stripped, so that a path can be copied from a refusal's message.
    path = re.sub(r"\[\d*\]", "", value.strip())
    if not re.fullmatch(r"[\w$-]+(\.[\w$-]+){0,9}", path, re.ASCII):
        raise ValueError("must be a field's dotted path, such as messages.content.name")
    return path


def whole_ms(seconds: float) -> float:
    return max(1, math.ceil(seconds * 1000)) / 1000


def format_duration(seconds: float) -> str:
    for unit in ("d", "h", "m", "s"):
        if seconds >= _SECONDS[unit] and seconds % _SECONDS[unit] == 0:
            return f"{seconds // _SECONDS[unit]:.0f}{unit}"
    return f"{round(seconds, 3):g}s" if seconds >= 1 else f"{round(seconds * 1000, 1):g}ms"


_AS_TEXT = WithJsonSchema({"type": "string", "pattern": f"^{_DURATION}$"})
Duration = Annotated[float, BeforeValidator(_positive_seconds), _AS_TEXT]
DurationOrZero = Annotated[float, BeforeValidator(_seconds), _AS_TEXT]
Percentage = Annotated[
    float, BeforeValidator(_fraction), WithJsonSchema({"type": "string", "pattern": f"^{_PERCENT}$"})
]
Count = Annotated[int, Field(gt=0, le=10**12), BeforeValidator(_not_boolean)]
Amount = Annotated[float, Field(gt=0, le=1e9), BeforeValidator(_not_boolean)]
FieldPath = Annotated[str, AfterValidator(_field_path)]
Name = Annotated[str, Field(pattern=NAME_PATTERN, coerce_numbers_to_str=True)]
