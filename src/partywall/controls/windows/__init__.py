"""Give each sensitive tenant the whole engine in turn."""
