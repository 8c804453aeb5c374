"""The engines: the call, their slots and windows, and whether they are fit for traffic."""
