"""Device code for any recurrence that keeps a ``[V, K]`` state in registers."""
