"""Runs that use the audit to judge the gateway: the demo, and the cost of each control."""
