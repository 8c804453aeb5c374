"""What outlives a process and what replicas share: balances and leases."""
