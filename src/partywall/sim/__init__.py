"""A small simulated engine with leaks of known size. Nothing it produces is a figure about a real one."""
