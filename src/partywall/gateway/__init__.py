"""The gateway: partition, mask and meter, on one request path."""
