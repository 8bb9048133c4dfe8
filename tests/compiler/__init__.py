"""What the compiler's passes make of a graph: the values, and the launches."""
