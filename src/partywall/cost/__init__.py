"""What each control costs, on a real engine or a simulated one."""
