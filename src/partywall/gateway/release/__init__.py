"""How a reply leaves: as it comes, or on a schedule."""
