"""Device code for chunked prefill, shared by every recurrence on a `[V, K]` state."""
