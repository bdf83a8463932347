"""How a route ranks when it is right but costly. bench/test_backends_compile.py finds such routes."""

# Below `asm`, and above `nvvm`.
COSTLY = 150
SLOW_TO_COMPILE = "it takes over 1.5 times as long to compile as asm"
