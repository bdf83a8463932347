import pytest


@pytest.fixture
def compiles(monkeypatch):
    """The kernels that ``kda_decode`` compiles during the test, starting from empty caches."""
    from cula_kernels.kda import decode_launch

    compiled = []
    compile_launch = decode_launch.compile_launch

    def counted(kernel, arch):
        compiled.append(kernel)
        return compile_launch(kernel, arch)

    decode_launch._cached_launch.cache_clear()
    decode_launch._shortcuts.clear()
    monkeypatch.setattr(decode_launch, "compile_launch", counted)
    return compiled
