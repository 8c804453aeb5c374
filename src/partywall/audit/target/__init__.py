"""The server under audit: finding it, calling it, and timing its replies."""
