"""The C header of an exported function. It keeps the names of CuTeDSL's own headers, and needs no CUDA header."""

from collections.abc import Iterator, Sequence
from itertools import count
from typing import Any

from cula_core.jobs.export.c_parameters import Dimensions, Parameter, Value

# Parameters get a trailing underscore, so that no Python name meets a C keyword or a name used here.
_TEMPLATE = """\
/* {name}: compiled for {arch} by CuTeDSL {build}. Written by cula-core; do not edit.
 * Link {name}.o and that release's libcute_dsl_runtime.so. Every function returns a cudaError_t. */
#ifndef CULA_EXPORT_{name}
#define CULA_EXPORT_{name}

#include <stdint.h>
#include <string.h>

#ifdef __cplusplus
extern "C" {{
#endif

struct CUlib_st;
struct CUstream_st; /* cudaStream_t points to one */

typedef struct {{
    struct CUlib_st *module;
}} {name}_Kernel_Module_t;
{types}
int32_t _cudaGetDeviceCount(int32_t *);
int32_t _cudaLibraryUnload(struct CUlib_st *);
int32_t {name}_cuda_init(struct CUlib_st **);
int32_t {name}_cuda_load_to_device(struct CUlib_st **, int32_t);
int32_t {symbol}(
    {lowered_types});

/* Call once, before the first launch. It prepares every visible device. */
static inline int32_t {name}_Kernel_Module_Load({name}_Kernel_Module_t *module) {{
    int32_t devices = 0, status = _cudaGetDeviceCount(&devices);
    if (status == 0) status = {name}_cuda_init(&module->module);
    for (int32_t device = 0; status == 0 && device < devices; device++)
        status = {name}_cuda_load_to_device(&module->module, device);
    return status;
}}

static inline int32_t {name}_Kernel_Module_Unload({name}_Kernel_Module_t *module) {{
    return _cudaLibraryUnload(module->module);
}}
{halves}
/* Launches on the current device. It checks no shape, stride or alignment. */
static inline int32_t cute_dsl_{name}_wrapper(
    {parameters}) {{
    (void)module;
    return {symbol}(
        {lowered_values});
}}

#ifdef __cplusplus
}}
#endif
#endif
"""

_HALVES = """
/* A 16-bit float travels in the low bits of a floating-point register. */
static inline float {name}_half(uint16_t bits) {{
    uint32_t word = bits;
    float carrier;
    memcpy(&carrier, &word, sizeof carrier);
    return carrier;
}}
"""


def header(name: str, symbol: str, parameters: Sequence[Parameter], arch: str, build: str) -> str:
    lowered = [list(_lowered(name, parameter)) for parameter in parameters]
    declared = [f"{name}_Kernel_Module_t *module", *(_declaration(name, each) for each in parameters)]
    return _TEMPLATE.format(
        name=name,
        symbol=symbol,
        arch=arch,
        build=build,
        types="".join(_types(name, each) for each in parameters if each.values[0].kind == "tensor"),
        halves=_HALVES.format(name=name) if any(_is_half(each.values[0]) for each in parameters) else "",
        parameters=",\n    ".join(declared),
        lowered_types=",\n    ".join(", ".join(c_type for c_type, _ in each) for each in lowered) or "void",
        lowered_values=",\n        ".join(", ".join(value for _, value in each) for each in lowered),
    )


def _declaration(name: str, parameter: Parameter) -> str:
    value = parameter.values[0]
    if value.kind == "tensor":
        return f"const {name}_Tensor{'List' * parameter.is_list}_{parameter.name}_t *{parameter.name}_"
    text = f"{value.c_type}{' ' * (value.kind == 'scalar')}"
    text += f"const {parameter.name}_[{len(parameter.values)}]" if parameter.is_list else f"{parameter.name}_"
    return text + f" /* the bits of the {value.llvm_type} */" * _is_half(value)


def _types(name: str, parameter: Parameter) -> str:
    tensor = f"{name}_Tensor_{parameter.name}_t"
    lines = [
        "",
        *(f"/* {_meaning(value)} */" for value in parameter.values),
        "typedef struct {",
        "    void *data;",
    ]
    for member, dimensions in _arrays(parameter.values[0]):
        lines.append(f"    int{dimensions.width}_t {member}[{sum(dimensions.mask)}];")
    lines.append(f"}} {tensor};")
    if parameter.is_list:
        lines += ["", "typedef struct {", f"    {tensor} elements[{len(parameter.values)}];"]
        lines += ["    int32_t count; /* not read */", f"}} {name}_TensorList_{parameter.name}_t;"]
    return "\n".join(lines) + "\n"


def _meaning(value: Value) -> str:
    tensor = value.source
    shape = _entries("dynamic_shapes", tensor.shape, value.shape)
    strides = _entries("dynamic_strides", tensor.stride, value.strides)
    aligned = f", aligned to {size} bytes" if (size := getattr(tensor, "_assumed_align", None)) else ""
    return f"{tensor.element_type.__name__}{aligned}\n * shape ({shape})\n * strides in elements ({strides})"


def _entries(member: str, sizes: Sequence[Any], dimensions: Dimensions) -> str:
    index = count()
    return ", ".join(
        f"{member}[{next(index)}]" + f": a multiple of {step}" * (step > 1) if dynamic else str(size)
        for size, dynamic in zip(sizes, dimensions.mask, strict=True)
        for step in [getattr(size, "divisibility", 1)]
    )


def _arrays(value: Value) -> list[tuple[str, Dimensions]]:
    arrays = [("dynamic_shapes", value.shape), ("dynamic_strides", value.strides)]
    return [(member, dimensions) for member, dimensions in arrays if dimensions.width]


def _lowered(name: str, parameter: Parameter) -> Iterator[tuple[str, str]]:
    """The C type and the expression of each value. LLVM passes a structure as one argument for each field."""
    for index, value in enumerate(parameter.values):
        if value.kind == "tensor":
            tensor = f"{parameter.name}_->" + f"elements[{index}]." * parameter.is_list
            yield "void *", f"{tensor}data"
            for member, dimensions in _arrays(value):
                for entry in range(sum(dimensions.mask)):
                    yield f"int{dimensions.width}_t", f"{tensor}{member}[{entry}]"
            continue
        scalar = f"{parameter.name}_" + f"[{index}]" * parameter.is_list
        if _is_half(value):
            yield "float", f"{name}_half({scalar})"
        else:
            yield value.c_type, scalar + " != 0" * (value.llvm_type == "i1")


def _is_half(value: Value) -> bool:
    return value.llvm_type in ("f16", "bf16")
