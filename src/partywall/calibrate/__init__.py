"""Measure a running engine for a policy: a first one (`init`), and the times that it can keep (`calibrate`)."""
