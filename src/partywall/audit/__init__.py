"""The audit: randomised trials against a live endpoint, and the verdicts that they support."""
