"""Every guarantee, as pure code: the standard library only, no I/O, and the time as an argument."""
