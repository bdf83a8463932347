"""Loads, stores, atomics and addresses."""

from cula_core.simulator.instruction import TYPES, Instruction, storage, translates, width

REDUCTIONS = ("add", "min", "max", "and", "or", "xor", "inc", "dec", "exch")

_WINDOWS = {
    "shared": "sim_shared_window",
    "cluster": "sim_shared_window",
    "local": "sim_thread->local",
    "param": "sim_launch.parameters",
}
_WATCHED = ("shared", "cluster", "global", "generic")


@translates("ld", "ldu", "st")
def transfer(i: Instruction) -> str:
    order, is_noncoherent = i.order(), i.take("nc")
    i.ignore("ca", "cg", "cs", "lu", "cv", "wb", "wt", "v2", "v4", "v8")
    i.ignore_cache_hints()
    kind, store, space = i.need(*TYPES, "b128"), i.stem == "st", i.space()
    if (base := i.names.get(i.terms(int(not store))[0])) and base.space == "local" and space == "param":
        space = "local"
    registers, ctype = i.vector(int(store)), storage(kind)
    size = len(registers) * width(kind) // 8
    code = f"{ctype} *p = {i.pointer(int(not store), space, size)};"
    if order:
        code += f"sim_strong(p, {size}, {'WRITE' if store else 'OBSERVES'} | {order});"
    elif is_noncoherent:
        code += f"sim_read_noncoherent(p, {size});"
    elif space in _WATCHED and not store:
        code += f"sim_access(p, {size}, READ);"
    elif space in _WATCHED:
        values = (f"p[{at}]" if each == "_" else i.get(each, kind) for at, each in enumerate(registers))
        return code + f"sim_store(p, ({ctype}[]){{{', '.join(values)}}}, {size});"
    for index, each in enumerate(registers):
        if each != "_":
            code += f"p[{index}] = {i.get(each, kind)};" if store else i.set(each, kind, f"p[{index}]")
    return code


@translates("mov.b128")
def move_wide(i: Instruction) -> str:
    targets, sources = i.vector(0), i.vector(1)
    given, taken = 128 // len(sources), 128 // len(targets)
    whole = " | ".join(f"(u128){i.get(each, f'b{given}')} << {given * at}" for at, each in enumerate(sources))
    return f"u128 t = {whole};" + "".join(
        i.set(each, f"b{taken}", f"t >> {taken * at}") for at, each in enumerate(targets)
    )


def reduction(i: Instruction) -> tuple[str, str]:
    """Take an operation and a type. Returns the type, and both as the C `Reduction` of one element."""
    i.ignore("noftz")
    operation, kind = i.need(*REDUCTIONS), i.need(*TYPES)
    element = kind.removesuffix("x2").upper()
    name = element if "F" in element else element.replace("B", "U")
    return kind, f"(Reduction){{{operation.upper()}, {name}}}"


@translates("atom", "red")
def atomic(i: Instruction) -> str:
    """One whose result is never read has seen nothing, and so acquires nothing."""
    order = i.order("relaxed")
    i.ignore("v2", "v4", "v8")
    i.ignore_cache_hints()
    at, space = int(i.stem == "atom"), i.space()
    values = i.vector(at + 1)
    if i.take("cas"):
        kind = i.need("b16", "b32", "b64", "b128")
        update = f"if (*p == *v) *p = {i.get(3, kind)};"
    else:
        kind, operation = reduction(i)
        update = f"reduce(p, v, sizeof v, {operation}, {int(space not in ('shared', 'cluster'))});"
    ctype, size = storage(kind), len(values) * width(kind) // 8
    code = f"{ctype} *p = {i.pointer(at, space, size)}, v[] = {{{', '.join(i.get(each, kind) for each in values)}}};"
    observes = "OBSERVES | " if at and i.is_result_read() else ""
    code += f"sim_strong(p, {size}, WRITE | UPDATES | {observes}{order});"
    if not at:
        return code + update
    olds = "".join(i.set(each, kind, f"old[{index}]") for index, each in enumerate(i.vector(0)))
    return f"{code} {ctype} old[{len(values)}]; memcpy(old, p, {size}); {update} {olds}"


@translates("cvta")
def convert_address(i: Instruction) -> str:
    kind, sign = i.need("u32", "u64"), "-" if i.take("to") else "+"
    return i.set(0, kind, f"{i.get(1, kind)} {sign} (u64){_WINDOWS.get(i.space(), 0)}")


@translates("mapa", "getctarank")
def map_address(i: Instruction) -> str:
    window, kind = "(u64)sim_shared_window" if i.space() == "generic" else "0", i.need("u32", "u64")
    address = f"(u32)({i.get(1, kind)} - {window})"
    if i.stem == "getctarank":
        return i.set(0, "u32", f"{address} >> 24")
    return i.set(0, kind, f"{window} + (({address} & 0xffffff) | {i.get(2, 'u32')} << 24)")


@translates("createpolicy")
def create_policy(i: Instruction) -> str:
    i.modifiers.clear()
    return i.set(0, "b64", "0")


@translates("prefetch", "prefetchu", "cp.async.bulk.prefetch", "applypriority", "discard")
def hint(i: Instruction) -> str:
    i.modifiers.clear()
    return ""


@translates("multimem.ld_reduce", "multimem.st", "multimem.red")
def multicast(i: Instruction) -> str:
    """There is one GPU, so a multicast address stands for one location: itself."""
    i.stem = i.stem.removeprefix("multimem.").removesuffix("_reduce")
    if i.stem == "ld":
        i.ignore(*REDUCTIONS, "acc::f32")
    return atomic(i) if i.stem == "red" else transfer(i)
