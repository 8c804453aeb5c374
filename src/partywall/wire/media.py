"""Measure the media in a request, from their headers alone. A small file can hold a huge picture."""

import base64
import contextlib
import io
import struct
from collections.abc import Iterator
from typing import Any, NamedTuple

from PIL import Image

from partywall.wire.shape import Json

MOST_MEGAPIXELS = 100
_PNG = b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR"
# Pillow draws the first frame of a GIF, and unpacks the comments of a PNG, as soon as it opens one.
_OPENED_BY_PILLOW = ("JPEG", "WEBP")
_JPEG_SCAN, _MOST_SCANS, WIDEST_ASPECT = b"\xff\xda", 64, 3
_OTHER_MEDIA = ("audio_url", "video_url", "input_audio", "file", "file_data", "file_url")
_HOLDERS_OF_PARTS = ("content", "output", "source")
Image.MAX_IMAGE_PIXELS = None  # The callers refuse by their own limits, and no pixel is ever decoded here.


class Medium(NamedTuple):
    size: int
    """The size is the bytes that an image takes in the request. It is 0 for other media."""
    megapixels: float | None
    """This is None except for an inline PNG, JPEG or WebP. A thin image counts as wider, since a model may pad it."""


def media_in(request: Json) -> Iterator[Medium]:
    for name in ("messages", "input", "documents", "query"):
        yield from _media_in(request.get(name))


def _media_in(value: Any) -> Iterator[Medium]:
    """Find media by the names of a part's fields, since engines also take a part whose `type` says something else."""
    if type(value) is list:
        for inner in value:
            yield from _media_in(inner)
    elif type(value) is dict:
        url, source = value.get("image_url"), value.get("source")
        urls = [url.get("url") if type(url) is dict else url]
        if type(source) is dict:
            data = source.get("type") != "text" and source.get("data")
            urls += [source.get("url"), data and f"data:;base64,{data}"]
        yield from map(_image, filter(None, urls))
        yield from (Medium(0, None) for name in _OTHER_MEDIA if value.get(name))
        yield from _media_in([value.get(name) for name in _HOLDERS_OF_PARTS])


def _image(url: Any) -> Medium:
    head, _, text = str(url).partition(",")
    with contextlib.suppress(OSError, ValueError, struct.error):
        if head.startswith("data:") and head.endswith(";base64"):
            short, long = sorted(_sides(base64.b64decode(text)))
            return Medium(len(text), long * max(short, long / WIDEST_ASPECT) / 1e6)
    return Medium(len(text), None)


def _sides(data: bytes) -> tuple[int, int]:
    if data.startswith(_PNG):
        return struct.unpack_from(">II", data, len(_PNG))
    with Image.open(io.BytesIO(data), "r", _OPENED_BY_PILLOW) as image:
        if image.format == "JPEG" and data.count(_JPEG_SCAN) > _MOST_SCANS:
            raise ValueError("each scan goes over the whole picture again")
        return image.size
