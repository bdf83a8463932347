"""Real processes that form a gloo group on this machine and share its card, or simulate one each."""

import os
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from multiprocessing import get_context


def _start(rank, count, folder):
    os.environ.update(
        GLOO_SOCKET_IFNAME="lo", CULA_CACHE="on", CULA_CACHE_DIR=str(folder.parent / "rank-kernels")
    )
    import torch

    torch.set_num_threads(1)
    torch.distributed.init_process_group(
        "gloo",
        init_method=f"file://{folder}/store",
        rank=rank,
        world_size=count,
        timeout=timedelta(minutes=10),
    )


@contextmanager
def ranks(count, folder):
    """Gives `on_each(function, *arguments)`, which returns each rank's result or exception."""
    with ExitStack() as stack:
        workers = [
            stack.enter_context(ProcessPoolExecutor(1, get_context("spawn"), _start, (rank, count, folder)))
            for rank in range(count)
        ]

        def on_each(function, *arguments):
            futures = [worker.submit(function, *arguments) for worker in workers]
            return [each.exception(timeout=900) or each.result() for each in futures]

        yield on_each
