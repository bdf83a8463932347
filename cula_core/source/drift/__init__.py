"""How CuTeDSL's public names differ between builds: the facts, and the rule of `lint` and `migrate` that uses them."""
