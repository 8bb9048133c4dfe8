"""When a compiled function traces, replays or runs its Python, and what it guards."""
