"""The card: what every question about the GPU is answered from."""

from dataclasses import dataclass

from cula_core.spec import targets

# Of the usual card with each compute capability. Any other has an H100's.
_PROCESSORS = {(8, 0): 108, (8, 6): 84, (8, 9): 128, (10, 0): 148, (10, 3): 148, (12, 0): 188, (12, 1): 48}

MEMORY = 4 << 30
"""The bytes of global memory that a card says it has."""

PROPERTIES = (
    ("COMPUTE_CAPABILITY_MAJOR", "major", "major"),
    ("COMPUTE_CAPABILITY_MINOR", "minor", "minor"),
    ("MULTIPROCESSOR_COUNT", "multi_processor_count", "multiProcessorCount"),
    ("WARP_SIZE", "warp_size", "warpSize"),
    ("MAX_THREADS_PER_BLOCK", "max_threads_per_block", "maxThreadsPerBlock"),
    ("MAX_THREADS_PER_MULTIPROCESSOR", "max_threads_per_multi_processor", "maxThreadsPerMultiProcessor"),
    ("MAX_REGISTERS_PER_MULTIPROCESSOR", "regs_per_multiprocessor", "regsPerMultiprocessor"),
    ("MAX_SHARED_MEMORY_PER_BLOCK", "shared_memory_per_block", "sharedMemPerBlock"),
    ("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN", "shared_memory_per_block_optin", "sharedMemPerBlockOptin"),
    (
        "MAX_SHARED_MEMORY_PER_MULTIPROCESSOR",
        "shared_memory_per_multiprocessor",
        "sharedMemPerMultiprocessor",
    ),
    ("L2_CACHE_SIZE", "L2_cache_size", "l2CacheSize"),
    ("GLOBAL_MEMORY_BUS_WIDTH", "memory_bus_width", "memoryBusWidth"),
    ("INTEGRATED", "is_integrated", "integrated"),
    ("MULTI_GPU_BOARD", "is_multi_gpu_board", "isMultiGpuBoard"),
)
"""The attributes that are also a device's properties, with their names in torch and in CUDA's runtime."""


@dataclass(frozen=True)
class Card:
    arch: str
    processors: int

    @classmethod
    def typical(cls, arch: str) -> "Card":
        return cls(arch, _PROCESSORS.get(targets.capability(arch), 132))

    @property
    def name(self) -> str:
        return f"simulated {self.arch}"

    @property
    def capability(self) -> tuple[int, int]:
        return targets.capability(self.arch)

    @property
    def shared_capacity(self) -> int:
        """The bytes of shared memory that a block may have."""
        major, minor = self.capability
        return (227 if major in (9, 10, 11) else 163 if (major, minor) in ((8, 0), (8, 7)) else 99) << 10

    @property
    def attributes(self) -> dict[str, int]:
        """By their names in `CUdevice_attribute`. Any other is 0. The rates and the L2 cache are an H100's."""
        major, minor = self.capability
        is_large = major in (9, 10) or (major, minor) == (8, 0)
        return {
            "COMPUTE_CAPABILITY_MAJOR": major,
            "COMPUTE_CAPABILITY_MINOR": minor,
            "MULTIPROCESSOR_COUNT": self.processors,
            "WARP_SIZE": 32,
            "MAX_THREADS_PER_BLOCK": 1024,
            "MAX_THREADS_PER_MULTIPROCESSOR": 2048 if is_large else 1536,
            "MAX_BLOCKS_PER_MULTIPROCESSOR": 32 if is_large else 16,
            "MAX_BLOCK_DIM_X": 1024,
            "MAX_BLOCK_DIM_Y": 1024,
            "MAX_BLOCK_DIM_Z": 64,
            "MAX_GRID_DIM_X": (1 << 31) - 1,
            "MAX_GRID_DIM_Y": 65535,
            "MAX_GRID_DIM_Z": 65535,
            "MAX_REGISTERS_PER_BLOCK": 65536,
            "MAX_REGISTERS_PER_MULTIPROCESSOR": 65536,
            "MAX_SHARED_MEMORY_PER_BLOCK": 48 << 10,
            "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN": self.shared_capacity,
            "MAX_SHARED_MEMORY_PER_MULTIPROCESSOR": self.shared_capacity + 1024,
            "RESERVED_SHARED_MEMORY_PER_BLOCK": 1024,
            "TOTAL_CONSTANT_MEMORY": 64 << 10,
            "L2_CACHE_SIZE": 50 << 20,
            "CLOCK_RATE": 1_980_000,
            "MEMORY_CLOCK_RATE": 2_619_000,
            "GLOBAL_MEMORY_BUS_WIDTH": 5120,
            "INTEGRATED": 0,
            "MULTI_GPU_BOARD": 0,
            "UNIFIED_ADDRESSING": 1,
            "CLUSTER_LAUNCH": int(major >= 9),
            "TENSOR_MAP_ACCESS_SUPPORTED": int(major >= 9),
        }


posed: list[Card] = []
"""The cards of the poses that are open, innermost last."""
