"""Device code that any kernel may use. Nothing here knows an algorithm, and nothing imports torch."""
