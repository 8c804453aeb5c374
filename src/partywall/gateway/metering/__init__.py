"""Quotas and leakage budgets, and the stores that keep them."""
