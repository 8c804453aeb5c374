"""What the cores of several controls share."""
