"""What a gateway and Partywall's plug-in for vLLM agree on, with or without shares."""

PLUGIN_METRIC = "partywall_plugin_info"
"""In the engine's `/metrics`, if the plug-in is loaded."""
SALTS_METRIC = "partywall_salts_grammars"
"""There too, if the plug-in gives each salt a grammar cache of its own."""
SEED_ARGUMENT = "partywall_seed"
"""In `vllm_xargs`, for a route that has no `seed`."""
SECRET_VARIABLE, SHORTEST_SECRET = "PARTYWALL_SECRET", 16
