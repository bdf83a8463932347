"""Loads, stores, atomics and addresses."""

from cula_core.simulator.instruction import ORDERINGS, SCOPES, TYPES, Instruction, storage, translates, width

REDUCTIONS = ("add", "min", "max", "and", "or", "xor", "inc", "dec", "exch")

_WINDOWS = {"shared": "sim_shared_window", "local": "sim_thread->local", "param": "sim_launch.parameters"}


@translates("ld", "ldu", "st")
def transfer(i: Instruction) -> str:
    ordered = i.take(*ORDERINGS)
    i.ignore("weak", "nc", "ca", "cg", "cs", "lu", "cv", "wb", "wt", "v2", "v4", "v8", *ORDERINGS, *SCOPES)
    i.ignore_cache_hints()
    kind, store = i.need(*TYPES), i.stem == "st"
    registers = i.vector(int(store))
    code = f"{storage(kind)} *p = {i.pointer(int(not store), i.space(), len(registers) * width(kind) // 8)};"
    for index, each in enumerate(registers):
        if each != "_":
            code += f"p[{index}] = {i.get(each, kind)};" if store else i.set(each, kind, f"p[{index}]")
    return "sim_poll();" + code if ordered and not store else code


def reduction(i: Instruction) -> tuple[str, str]:
    """Take an operation and a type. Returns the type, and both as the C `Reduction` of one element."""
    i.ignore("noftz")
    operation, kind = i.need(*REDUCTIONS), i.need(*TYPES)
    element = kind.removesuffix("x2").upper()
    name = element if "F" in element else element.replace("B", "U")
    return kind, f"(Reduction){{{operation.upper()}, {name}}}"


@translates("atom", "red")
def atomic(i: Instruction) -> str:
    i.ignore("v2", "v4", "v8", *ORDERINGS, *SCOPES)
    i.ignore_cache_hints()
    at, space = int(i.stem == "atom"), i.space()
    values = i.vector(at + 1)
    if i.take("cas"):
        kind = i.need("b16", "b32", "b64")
        update = f"if (*p == *v) *p = {i.get(3, kind)};"
    else:
        kind, operation = reduction(i)
        update = f"reduce(p, v, sizeof v, {operation}, {int(space != 'shared')});"
    ctype, size = storage(kind), len(values) * width(kind) // 8
    code = f"{ctype} *p = {i.pointer(at, space, size)}, v[] = {{{', '.join(i.get(each, kind) for each in values)}}};"
    if not at:
        return code + update
    olds = "".join(i.set(each, kind, f"old[{index}]") for index, each in enumerate(i.vector(0)))
    return f"sim_poll(); {code} {ctype} old[{len(values)}]; memcpy(old, p, {size}); {update} {olds}"


@translates("cvta")
def convert_address(i: Instruction) -> str:
    kind, sign = i.need("u32", "u64"), "-" if i.take("to") else "+"
    return i.set(0, kind, f"{i.get(1, kind)} {sign} (u64){_WINDOWS.get(i.space(), 0)}")


@translates("mapa")
def map_address(i: Instruction) -> str:
    i.space()
    kind = i.need("u32", "u64")
    return f'if ({i.get(2, "u32")}) sim_fail("the cluster has one block");' + i.set(0, kind, i.get(1, kind))


@translates("createpolicy")
def create_policy(i: Instruction) -> str:
    i.modifiers.clear()
    return i.set(0, "b64", "0")


@translates("prefetch", "prefetchu", "cp.async.bulk.prefetch", "applypriority")
def hint(i: Instruction) -> str:
    i.modifiers.clear()
    return ""
