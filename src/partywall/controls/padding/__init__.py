"""Send a reply in frames of one size, at a steady rate."""
