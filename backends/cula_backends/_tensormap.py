"""NVVM's names for the codes of a tensor map's enumerated fields."""

# For each field: its enum, and its members in the order of PTX's codes.
FIELD_CODES = {
    "elemtype": (
        "TensormapElemtype",
        ("u8", "u16", "u32", "s32", "u64", "s64", "f16", "f32", "f32_ftz", "f64", "bf16", "tf32", "tf32_ftz",
         "b4x16", "b4x16p64", "b6x16p32"),
    ),
    "interleave_layout": ("TensormapInterleaveLayout", ("no_interleave", "b16", "b32")),
    "swizzle_mode": ("TensormapSwizzleMode", ("no_swizzling", "b32", "b64", "b128")),
    "swizzle_atomicity": ("TensormapSwizzleAtomicity", ("b16", "b32", "b32_flip_8b", "b64")),
    "fill_mode": ("TensormapFillMode", ("zero", "oob_nan")),
}  # fmt: skip
