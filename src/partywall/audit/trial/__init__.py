"""One trial: the victim that draws a secret, and what an observer sees."""
