site_name: cbwk-jax
theme:
  name: readthedocs
  navigation_depth: 2
extra_css: [style.css]
nav:
  - Home: index.md
  - Start:
      - start/first-run.md
      - start/algorithm-1.md
      - start/many-seeds.md
  - Guides:
      - guides/choosing.md
      - guides/studies.md
      - guides/data.md
      - guides/worlds.md
      - guides/constraints.md
      - guides/bidding.md
      - guides/markets.md
      - guides/extending.md
      - guides/gpu.md
      - guides/logs.md
      - guides/agent.md
      - guides/workers.md
      - guides/gateway.md
  - Reference:
      - reference/terms.md
      - reference/trials.md
      - reference/policies.md
      - reference/units.md
      - reference/auto.md
      - reference/paced.md
      - reference/worlds.md
      - reference/constraints.md
      - reference/markets.md
      - reference/sweeps.md
      - reference/reports.md
      - reference/data.md
      - reference/logs.md
      - reference/agent.md
      - reference/store.md
      - reference/formats.md
      - reference/protocols.md
      - reference/kernel.md
      - reference/gpu.md
      - reference/api.md
  - Results:
      - results/index.md
      - results/paper.md
      - results/leaderboard.md
      - results/auto.md
      - results/worlds.md
      - results/constraints.md
      - results/markets.md
      - results/logs.md
      - results/agent.md
      - results/speed.md
      - results/gpu.md
# `make docs` is strict, so each of these warnings fails it.
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
markdown_extensions:
  - pymdownx.highlight:
      use_pygments: false
  - pymdownx.superfences
  - pymdownx.snippets:
      base_path: !relative $config_dir/experiments/results
      check_paths: true
hooks:
  - notebooks/in_the_site.py
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            show_root_heading: true
            show_source: false
            filters: ["!^_"]
            separate_signature: true
            docstring_section_style: list
            docstring_options:
              returns_multiple_items: false
