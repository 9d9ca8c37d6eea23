site_name: jppo
site_description: Proximal Policy Optimization as pure JAX functions
site_dir: build/site
use_directory_urls: false  # so that the pages also open as files
strict: true
hooks: [docs/tools/hooks.py]
watch: [jppo]
exclude_docs: /tools/
extra_css: [style.css]
extra:
  generator: false

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false  # a web font would come from another host
  features: [navigation.tabs, navigation.expand, navigation.footer, content.code.copy, toc.follow]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
      toggle: {icon: material/weather-night, name: Switch to dark colours}
    - media: "(prefers-color-scheme: dark)"
      scheme: slate
      toggle: {icon: material/weather-sunny, name: Switch to light colours}

markdown_extensions:
  - admonition
  - attr_list
  - def_list
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 3}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            extensions: [docs/tools/docstrings.py]
            docstring_section_style: list
            docstring_options: {warn_missing_types: false}
            filters: ["!^_"]
            inherited_members: true
            line_length: 76
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_labels: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false

nav:
  - Start:
      - Overview: index.md
      - start.md
  - Guides:
      - guides/own-environment.md
      - guides/not-learning.md
      - guides/runs.md
      - guides/sweeps.md
      - guides/experiments.md
      - guides/own-network.md
      - guides/own-method.md
      - guides/recipes.md
      - guides/own-loop.md
      - guides/several-agents.md
      - guides/robotics.md
      - guides/offline.md
      - guides/policies.md
      - guides/porting.md
      - guides/hardware.md
  - Concepts:
      - concepts/ppo.md
      - concepts/scores.md
      - concepts/compiling.md
      - concepts/parity.md
      - concepts/architecture.md
  - Reference:
      - reference/config.md
      - reference/command-line.md
      - Python:
          - reference/training.md
          - reference/policies.md
          - reference/sweeps-api.md
          - reference/experiments-api.md
          - reference/algorithm-api.md
          - reference/shipped-methods.md
          - reference/datasets.md
      - Rules and formats:
          - reference/environments.md
          - reference/suites.md
          - reference/python-environments.md
          - reference/networks.md
          - reference/teams-and-games.md
          - reference/metrics.md
          - reference/run-folders.md
          - reference/experiments.md
  - benchmarks.md
  - changelog.md
