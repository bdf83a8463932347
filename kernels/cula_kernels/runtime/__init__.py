"""Host code on torch tensors that every recurrence shares. Start with `entry`, which every public function calls.

`arguments` and `memory` check a call, `operators` and `autograd` show it to torch, and `launch` finds its kernels. Each
kind of call then has a module: `chunked_entry`, `chunked`, `prefill`, `backward` and `parallel` go in chunks, and
`decode`, `sequences` and `speculative`, on `recurrent`, go token by token. `convolution` and `norm` are
the parts of a layer around them.
"""
