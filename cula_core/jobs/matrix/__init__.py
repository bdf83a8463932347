"""Run things on other CuTeDSL builds, each in an environment of its own."""
