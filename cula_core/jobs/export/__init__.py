"""`cula export`: a compiled function for callers in C."""
