"""The running gateway: its policy, reloads, signals, workers, metrics and logs."""
