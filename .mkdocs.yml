site_name: qnets
theme: readthedocs
nav:
  - Home: index.md
  - tutorial.md
  - quantizers.md
  - layers.md
  - training.md
  - data.md
  - deployment.md
  - packing.md
  - gpu.md
  - results.md
  - benchmarks.md
  - migrating.md
  - architecture.md
  - api.md
  - contributing.md
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            show_root_heading: true
            show_source: false
            merge_init_into_class: true
