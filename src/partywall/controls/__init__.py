"""A folder for each control. Its `core` is pure: the standard library only, no I/O, and the time as an argument."""
