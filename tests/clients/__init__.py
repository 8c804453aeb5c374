"""Real client programs, unmodified, run through the gateway."""
