"""Options that several commands share."""

import math
from pathlib import Path
from typing import Annotated

import typer

from partywall.errors import UserError


def fraction(option: typer.CallbackParam, value: float | None) -> float | None:
    if value is not None and not 0 < value < 1:
        raise UserError(f"{option.opts[0]} must be between 0 and 1, not {value:g}")
    return value


def positive(option: typer.CallbackParam, value: float | None) -> float | None:
    if value is not None and not 0 < value < math.inf:
        raise UserError(f"{option.opts[0]} must be above 0, not {value:g}")
    return value


PolicyFile = Annotated[Path, typer.Argument(metavar="POLICY", help="The policy, in YAML.")]
Rate = Annotated[
    float | None,
    typer.Option(callback=positive, help="Queries a second that a tenant can reach, for the exposure figures."),
]
Authorized = Annotated[
    bool,
    typer.Option("--authorized", help="State that you operate the server or may test it. Needed beyond loopback."),
]
