"""Find the fields of a shape."""

from collections.abc import Iterator

from partywall.wire.shape import Json, Shape, Using


def objects_in(shape: Shape) -> Iterator[Json]:
    """Yield the shapes of the objects that a value of this shape can be, or be a list of."""
    if type(shape) is dict:
        yield shape
    elif type(shape) is Using:
        yield from objects_in(shape.shape)
    elif type(shape) in (tuple, list):
        for option in shape:
            yield from objects_in(option)


def fields_of(shape: Shape, parent: str = "") -> Iterator[tuple[str, Shape]]:
    """Yield every field at any depth, as its dotted path and its decision."""
    for fields in objects_in(shape):
        for name, decision in fields.items():
            yield parent + name, decision
            yield from fields_of(decision, f"{parent}{name}.")
