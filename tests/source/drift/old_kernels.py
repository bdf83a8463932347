"""Kernels of libraries that were written for CuTeDSL 4.4, against float64 on a simulated sm_100a.

`python old_kernels.py NAME...` prints the build, and then each one's relative RMS error.
"""

import sys

import torch

import cula_core


def random(*shape, dtype=torch.bfloat16):
    return torch.randn(*shape).to(dtype).cuda()


def _attention(*inputs):
    from flash_attn.cute import flash_attn_func

    return flash_attn_func(*inputs, causal=True)[0]


def _exact_attention(*inputs):
    heads_first = (each.double().transpose(1, 2) for each in inputs)
    return torch.nn.functional.scaled_dot_product_attention(*heads_first, is_causal=True).transpose(1, 2)


def attention():
    """The keys grow, so that the running maximum moves and the output is rescaled."""
    q, k, v = (random(1, 300, 2, 128) for _ in "qkv")
    k *= torch.linspace(0.5, 4, 300, device="cuda")[:, None, None]
    yield _attention(q, k, v), _exact_attention(q, k, v)


def attention_backward():
    inputs, gradient = [random(1, 200, 1, 64).requires_grad_() for _ in "qkv"], random(1, 200, 1, 64)
    exact = [each.detach().double().requires_grad_() for each in inputs]
    _attention(*inputs).backward(gradient)
    _exact_attention(*exact).backward(gradient.double())
    yield from ((ours.grad, theirs.grad) for ours, theirs in zip(inputs, exact, strict=True))


def softmax():
    import quack

    x = random(8, 1024)
    yield quack.softmax(x), x.double().softmax(-1)


def gemm():
    from quack.gemm_interface import gemm

    a, b = random(256, 192), random(192, 256)
    yield gemm(a, b, tuned=False), a.double() @ b.double()


def amax():
    """MXFP8: each 32 numbers of a row share a power of two."""
    from cudnn.gemm_amax import gemm_amax_wrapper_sm100

    rows, depth = 256, 256
    values = [random(1, rows, depth, dtype=torch.float8_e4m3fn) for _ in "ab"]
    powers = [torch.randint(-2, 3, (rows, depth // 32)) for _ in "ab"]
    a, b = (x[0].double() * 2.0 ** p.repeat_interleave(32, 1) for x, p in zip(values, powers, strict=True))
    result = gemm_amax_wrapper_sm100(*(x.permute(1, 2, 0) for x in values), *map(_scales, powers))
    yield result["c_tensor"][..., 0], a @ b.T
    yield result["amax_tensor"].reshape(()), (a @ b.T).abs().max()


def _scales(powers):
    """In the tiles of 128 rows and 4 scales that the tensor core reads."""
    tiles = (powers + 127).to(torch.uint8).view(1, -1, 4, 32, powers.shape[1] // 4, 4)
    stored = tiles.permute(0, 1, 4, 3, 2, 5).contiguous().view(torch.float8_e8m0fnu).cuda()
    return stored.permute(3, 4, 1, 5, 2, 0)


if __name__ == "__main__":
    print("build", cula_core.current_build())
    torch.manual_seed(0)
    for name in sys.argv[1:]:
        # The backward's blocks exit with no wait for their last TMA store.
        with cula_core.simulate(
            "sm_100a", ignore="early-exit" if name == "attention_backward" else ()
        ) as launches:
            errors = [(ours.double() - exact).norm() / exact.norm() for ours, exact in globals()[name]()]
        assert launches
        print(name, f"{torch.stack(errors).max().item():.2g}")
