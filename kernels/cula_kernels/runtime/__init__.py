"""Host code on torch tensors that every recurrence shares. Start with `entry`, which every public function calls.

`arguments` and `memory` check a call, `operators` and `autograd` show it to torch, and `launch` finds its kernels. Each
kind of call then has a module: `chunked`, `prefill`, `backward` and `parallel` for those that go in chunks, and
`decode`, `sequences` and `speculative`, on `recurrent`, for those that go token by token.
"""
