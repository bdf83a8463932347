"""`cula migrate`: rewrite a library's uses of CuTeDSL's private modules. Reads source, and never imports it."""
