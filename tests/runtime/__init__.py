"""Loading the core, its errors, and threads, forks and interrupts around it."""
