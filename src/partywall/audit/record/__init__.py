"""Trials on disk: what an audit writes, and what `analyze` reads."""
