"""Measure, partition, mask and meter the timing channels between tenants of an LLM server.

The public Python API is `partywall.leakage`. Every other module is internal.
"""

__version__ = "0.1.0"
