"""From a client's request to its end: who sent it, whether it is admitted, and the states it goes through."""
