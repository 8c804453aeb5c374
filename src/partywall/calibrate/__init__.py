"""Measure a running engine, to write a first policy (`init`) or to find the times that it can keep (`calibrate`)."""
