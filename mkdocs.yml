site_name: cula-core
strict: true
use_directory_urls: false # so that the site can be read from disk
hooks: [docs/hooks.py]
exclude_docs: |
  hooks.py
  __pycache__/

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false
  features: [navigation.sections, navigation.footer, content.code.copy]

markdown_extensions:
  - tables
  - toc: { permalink: true }
  - pymdownx.highlight
  - pymdownx.superfences:
      custom_fences:
        - { name: mermaid, class: mermaid }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [., kernels]
          options:
            filters: ["!^_"]
            heading_level: 3
            merge_init_into_class: true
            separate_signature: true
            show_root_heading: true
            show_root_full_path: false
            show_signature_annotations: true
            show_source: false

nav:
  - index.md
  - tutorial.md
  - For kernel authors:
      - usage.md
      - tensor-maps.md
      - backends.md
      - plugins.md
      - simulator.md
      - migrating.md
      - lint.md
      - public-names.md
      - upgrading.md
      - caching.md
      - export.md
  - For model and engine authors:
      - attention.md
      - fla.md
      - engines.md
      - prefill.md
      - training.md
      - gdn.md
      - parallel.md
      - kernels.md
      - layer.md
      - serving.md
      - precompile.md
      - blackwell.md
      - accuracy.md
      - performance.md
  - Reference:
      - reference/core.md
      - reference/plugin.md
      - reference/kernels.md
      - commands.md
      - Ops:
          - ops/README.md
          - ops/arithmetic.md
          - ops/async_copy.md
          - ops/bit_manipulation.md
          - ops/conversion.md
          - ops/memory.md
          - ops/multimem.md
          - ops/scalar_arithmetic.md
          - ops/synchronisation.md
          - ops/tensor_memory.md
          - ops/warp.md
          - ops/warp_matrix.md
          - ops/warpgroup_matrix.md
      - support.md
      - support-table.md
  - For contributors:
      - architecture.md
      - development.md
      - algorithms.md
      - recurrences.md
      - benchmarks.md
