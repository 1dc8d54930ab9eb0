site_name: cbwk-jax
theme: readthedocs
nav:
  - Start: index.md
  - Concepts and notation: concepts.md
  - Running trials: simulator.md
  - Which policy and oracle: choosing.md
  - Units and outliers: units.md
  - Worlds that change: worlds.md
  - Sweeps: sweeps.md
  - Studies and tuning: studies.md
  - Figures and tables: figures.md
  - Your own data: data.md
  - Logs and the agent: live.md
  - Your own parts: extending.md
  - The paper's experiment: paper.md
  - The paper, claim by claim: claims.md
  - auto and the leaderboard: auto.md
  - paced: paced.md
  - Performance: performance.md
  - The kernel: kernel.md
  - GPUs and the doctor: gpu.md
  - API reference: api.md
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
