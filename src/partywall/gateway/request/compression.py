"""Bodies that a client has compressed."""

import gzip
import io
import zlib

import zstandard

from partywall.gateway.refusal import Refusal, invalid


def decompress(body: bytes, coding: str, most: int) -> bytes | None:
    """None if it comes to more than `most` bytes, which are then never made."""
    try:
        if coding in ("gzip", "x-gzip"):
            data = gzip.GzipFile(fileobj=io.BytesIO(body)).read(most + 1)
        elif coding == "deflate":
            data = zlib.decompressobj().decompress(body, most + 1)
        elif coding == "zstd":
            data = zstandard.ZstdDecompressor().stream_reader(io.BytesIO(body), read_across_frames=True).read(most + 1)
        else:
            message = "the body's Content-Encoding must be gzip, deflate or zstd"
            raise Refusal(415, "unsupported_encoding", message, headers={"accept-encoding": "gzip, deflate, zstd"})
    except (OSError, EOFError, zlib.error, zstandard.ZstdError):
        raise invalid("", f"is not valid {coding}, which its Content-Encoding names") from None
    return data if len(data) <= most else None
