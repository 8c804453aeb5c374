"""Keep each tenant's prompts in a cache partition that no other tenant can find."""
