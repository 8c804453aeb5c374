"""Give each sensitive tenant a fixed part of every step of vLLM."""
