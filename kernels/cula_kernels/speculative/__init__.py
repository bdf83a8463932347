"""Speculative decoding: verify draft tokens against a pool of states, then commit the accepted ones."""
