"""The gateway: everything that touches CuTeDSL's private modules lives in this package."""
