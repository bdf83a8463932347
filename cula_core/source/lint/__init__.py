"""Find uses of CuTeDSL's private modules. This reads source: it imports neither that nor CuTeDSL."""
