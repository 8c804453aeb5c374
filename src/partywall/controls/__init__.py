"""Each control has a folder. Its `core` is pure: only the standard library, no I/O, and the time as an argument."""
