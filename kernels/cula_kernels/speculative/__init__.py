"""Speculative decoding for any `TokenRule`: `verify` draft tokens against a pool, then `commit` the accepted ones.

A sequence's tokens form a chain, or a tree in which each token names an earlier one as its parent. A set of tokens,
such as a token's lineage, is a mask with bit t for token t. `board` is the part of verifying that needs no state.
`accepted` finds the tokens to commit. With a journal, `journal_drafts` leaves them there for `journal_commit`.
`states` serves an engine that cannot commit, by storing a state for each token.
"""
