"""The scripts behind the manual's results. Run one as `python -m experiments.paper.theory`."""
