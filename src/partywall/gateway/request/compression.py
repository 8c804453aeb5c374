"""Bodies that a client has compressed."""

import io
import zlib

import zstandard

from partywall.gateway.refusal import Refusal, invalid


def decompress(body: bytes, coding: str, most: int) -> bytes | None:
    """Returns None if the result would exceed `most` bytes, and stops decompressing at that point."""
    try:
        if coding in ("gzip", "x-gzip"):
            # The gzip module is slow over padding and empty members, and other tenants would wait for it.
            member = zlib.decompressobj(16 + zlib.MAX_WBITS)
            data = member.decompress(body, most + 1)
            if len(data) <= most and (member.unused_data or not member.eof):
                raise invalid("", "must be one whole gzip member, with nothing after it")
        elif coding == "deflate":
            data = zlib.decompressobj().decompress(body, most + 1)
        elif coding == "zstd":
            data = zstandard.ZstdDecompressor().stream_reader(io.BytesIO(body), read_across_frames=True).read(most + 1)
        else:
            message = "the body's Content-Encoding must be gzip, deflate or zstd"
            raise Refusal(415, "unsupported_encoding", message, headers={"accept-encoding": "gzip, deflate, zstd"})
    except (zlib.error, zstandard.ZstdError):
        raise invalid("", f"is not valid {coding}, which its Content-Encoding names") from None
    return data if len(data) <= most else None
