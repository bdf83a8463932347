"""`cula doctor`: the state of this environment."""
