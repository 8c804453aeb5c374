"""SSE framing and the API dialects: bytes in, events out."""
