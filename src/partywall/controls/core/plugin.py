"""What a gateway and Partywall's plug-in for vLLM agree on, with or without shares."""

PLUGIN_METRIC = "partywall_plugin_info"
"""The engine's `/metrics` has this metric if the plug-in is loaded."""
SALTS_METRIC = "partywall_salts_grammars"
"""The engine's `/metrics` has this metric if the plug-in gives each salt a grammar cache of its own."""
SEED_ARGUMENT = "partywall_seed"
"""This key of `vllm_xargs` carries the seed on a route that has no `seed` field."""
SECRET_VARIABLE, SHORTEST_SECRET = "PARTYWALL_SECRET", 16
