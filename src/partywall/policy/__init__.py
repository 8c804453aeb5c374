"""The policy: its schema, its loading, what it resolves to, and what it leaves open."""
