"""`cula check`: judge compiles by their saved figures."""
