"""Walking nested containers and objects, and naming what they hold."""
