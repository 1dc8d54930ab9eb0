site_name: cbwk-jax
theme: readthedocs
nav:
  - Start: index.md
  - Running trials: simulator.md
  - Policies, oracles and units: choosing.md
  - Worlds that change: worlds.md
  - Floors, ratios and bidding: constraints.md
  - Sweeps: sweeps.md
  - Studies, tuning and figures: studies.md
  - Your own data: data.md
  - From a log to an agent: live.md
  - The agent: agent.md
  - Behind a gateway: gateway.md
  - The agent's store and speed: ledger.md
  - Your own parts: extending.md
  - The paper: paper.md
  - auto, paced and the leaderboard: auto.md
  - Performance: performance.md
  - The kernel: kernel.md
  - GPUs and the doctor: gpu.md
  - API reference: api.md
validation:
  anchors: warn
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
            separate_signature: true
            docstring_section_style: list
