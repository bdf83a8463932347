"""Speculative decoding for any `TokenRule`: `verify` draft tokens against a pool, then `commit` the accepted ones."""
