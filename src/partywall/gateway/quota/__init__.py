"""Quotas and leakage budgets: accounts, reservations and their settlement."""
