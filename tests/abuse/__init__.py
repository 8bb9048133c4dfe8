"""Wrong arguments, damaged files and outsized graphs, tried under caps on memory and time."""
