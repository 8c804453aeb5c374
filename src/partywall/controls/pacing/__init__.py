"""Release every reply at deadlines that allow for the worst load."""
