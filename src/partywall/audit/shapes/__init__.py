"""Group testing: try many features of a request at once, and bisect only those groups that leak.

A feature switches a cache on, so features add up and do not dilute each other. A *shape* is a set of switches: the
features of a request, its route and model, and the conditions under which it is sent.
"""
