"""One compile, and what came out of it."""
