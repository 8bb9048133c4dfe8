"""The project around the library: docs, examples, benchmarks, packaging and the card kit."""
