- id: cula-lint
  name: cula lint
  description: Forbid uses of CuTeDSL's private modules, and name the ops that replace them.
  entry: cula lint
  language: python
  types_or: [python, pyi, jupyter]
  require_serial: true
