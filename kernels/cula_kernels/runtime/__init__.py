"""Host code on torch tensors that every recurrence shares: checks, launches, operators and autograd."""
