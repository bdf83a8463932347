"""Instructions that the lanes of a warp execute together."""

from collections.abc import Sequence

from cula_core.simulator.instruction import Instruction, translates

_VOTES = {"all": "v[0] == v[1]", "any": "v[0] != 0", "uni": "v[0] == v[1] || !v[0]", "ballot": "v[0]"}


def collective(
    i: Instruction, function: str, inputs: Sequence[str], outputs: Sequence[str] = (), mask: str = "ALIGNED"
) -> str:
    """C that meets the other lanes, and has the runtime's `function` turn their `inputs` into `outputs`.

    Each lane has an array `v` of words, which holds the C expressions `inputs` before and the values of the
    registers `outputs` after. With no `mask`, all 32 lanes must come to this same instruction.
    """
    size = max(len(inputs), len(outputs), 2)
    results = "".join(i.set(each, "b32", f"v[{index}]") for index, each in enumerate(outputs))
    call = f"void {function}(u32 **, u32); sim_collective({function}, v, {mask});"
    return f"u32 v[{size}] = {{{', '.join(inputs) or 0}}}; {call} {results}"


@translates("shfl.sync")
def shuffle(i: Instruction) -> str:
    *operands, mask = i.sources(i.need("b32"))
    return collective(i, f"warp_shuffle_{i.need('up', 'down', 'bfly', 'idx')}", operands, i.vector(0), mask)


@translates("vote.sync")
def vote(i: Instruction) -> str:
    i.need("pred", "b32")
    meet = collective(i, "warp_ballot", [i.get(1, "pred")], mask=i.get(2, "b32"))
    return meet + i.set(0, "b32", _VOTES[i.need(*_VOTES)])


@translates("match.any.sync", "match.all.sync")
def match(i: Instruction) -> str:
    value, mask = f"(u64){i.get(1, i.need('b32', 'b64'))}", i.get(2, "b32")
    code = collective(i, "warp_match", [value, f"{value} >> 32"], mask=mask)
    code += "v[1] = v[0] == v[1];" + ("v[0] *= v[1];" if "all" in i.stem else "")
    return code + "".join(i.set(each, "b32", f"v[{index}]") for index, each in enumerate(i.vector(0)))


@translates("activemask.b32")
def active_lanes(i: Instruction) -> str:
    return "u32 sim_active_lanes(void);" + i.set(0, "b32", "sim_active_lanes()")


@translates("elect.sync")
def elect(i: Instruction) -> str:
    leader, elected = i.vector(0)
    code = collective(i, "warp_ballot", ["1"], mask=i.get(1, "b32")) + "u32 first = __builtin_ctz(v[0]);"
    return code + i.set(leader, "b32", "first") + i.set(elected, "pred", "first == sim_thread->lane")


@translates("redux.sync")
def reduce(i: Instruction) -> str:
    operation = i.need("add", "min", "max", "and", "or", "xor").upper()
    kind = i.need("u32", "s32", "b32", "f32").upper().replace("B", "U")
    value = i.get(1, "b32") + (" & 0x7fffffff" if i.take("abs") else "")
    inputs = [value, operation + (" | NAN_" if i.take("NaN") else ""), kind]
    return collective(i, "warp_reduce", inputs, i.vector(0), i.get(2, "b32"))
