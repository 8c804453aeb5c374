"""From recorded trials to findings. Nothing here sends a request."""
