"""Refusals for faults in NVVM itself, which every route but inline PTX shares."""

from cula_core.plugin import Call, targets


def drops_ordered_load(call: Call) -> str | None:
    """A relaxed or acquiring load is effectful, so each call must stay."""
    if call.modifiers["sem"] in ("relaxed", "acquire"):
        return "NVVM merges two relaxed or acquiring loads of one address when their results are unused"
    return None


def loses_cache_policy(call: Call) -> str | None:
    """The load or store compiles, with a register that nothing has written in the policy's place."""
    if "cache_policy" in call.types and call.build.before("4.6") and call.build.flavour == "cu12":
        return "on cu12 builds before 4.6, NVVM passes loads and stores a wrong cache policy"
    return None


def rejects_prefetch(call: Call) -> str | None:
    """PTX has `prefetch` on every target, but NVVM reports an unsupported operation."""
    return None if call.arch in targets.SM90_UP else "NVVM compiles prefetch only for sm_90 and later"
