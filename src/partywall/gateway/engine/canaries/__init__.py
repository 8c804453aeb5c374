"""Check an engine by its behaviour, since it accepts any field and may ignore it.

A route passes only on positive evidence: other partitions miss a prompt that the same partition is seen to hit.
"""
