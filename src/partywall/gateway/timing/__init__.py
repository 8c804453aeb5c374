"""When things may happen. The schedules are pure: they take the time as an argument."""
