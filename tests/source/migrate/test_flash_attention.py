"""FlashAttention-4, installed by name, leaves the private modules by `cula migrate` alone."""

from tests.source.migrate.libraries import assert_same_machine_code, cula, migrated


def test_no_private_use_is_left_and_the_forward_kernel_is_the_same(tmp_path):
    library = migrated("flash_attn", tmp_path)
    assert (len(library.report["converted"]), library.report["left"]) == (55, [])
    assert cula("lint", library.after)[0]["findings"] == []
    # Blackwell's kernel has the computed templates, the emulated exp2 and the three-input maximum.
    assert_same_machine_code(library, "attention", "sm_100a")
