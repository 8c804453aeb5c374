"""The demo: audit an engine by itself, and then behind each control."""
