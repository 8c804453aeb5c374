"""Measure the media in a request, from their headers alone. A small file can hold a huge picture."""

import base64
import contextlib
import io
from collections.abc import Iterator
from typing import Any, NamedTuple

from PIL import Image

MOST_MEGAPIXELS = 100
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF")
_OTHER_MEDIA = ("audio_url", "video_url", "input_audio", "file", "file_data", "file_url")
Image.MAX_IMAGE_PIXELS = None  # The callers refuse by their own limits, and no pixel is ever decoded here.


class Medium(NamedTuple):
    size: int
    """In the request, in bytes."""
    megapixels: float | None
    """None unless it is an inline image in a common format."""


def media_in(value: Any) -> Iterator[Medium]:
    """By the names of its fields, since engines also take a part whose `type` says something else."""
    if type(value) is dict:
        source = value.get("source")
        if url := value.get("image_url"):
            yield _image(url.get("url") if type(url) is dict else url)
        if type(source) is dict and source.get("type") in ("base64", "url"):
            yield _image(source.get("url") or f"data:;base64,{source.get('data')}")
        yield from (Medium(0, None) for name in _OTHER_MEDIA if value.get(name))
    for inner in value.values() if type(value) is dict else value if type(value) is list else ():
        yield from media_in(inner)


def _image(url: Any) -> Medium:
    head, _, data = str(url).partition(",")
    if head.startswith("data:") and head.endswith(";base64"):
        with (
            contextlib.suppress(OSError, ValueError),
            Image.open(io.BytesIO(base64.b64decode(data)), "r", _FORMATS) as image,
        ):
            return Medium(len(data), image.width * image.height / 1e6)
    return Medium(len(data), None)
