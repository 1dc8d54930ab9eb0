"""The paper's experiment on real queries, as `cbwk paper` plays it, with paired differences."""

from __future__ import annotations

import cbwk_jax as cb
from cbwk_jax import cli
from experiments.recording import FIGURES, MSLR, parser_with_data, record, with_interval

NAMES = {"aupd": "AUPD", "pgd_adaptive": "PGD Adaptive", "square_cbwk": "SquareCBwK"}


def main() -> None:
    data = parser_with_data(__doc__).parse_args().data / MSLR
    paper = cli.parser().parse_args(["paper", "--out", "unused"])
    queries = cb.data.read_ranking(data)
    env = cb.envs.ranking(queries, noise=paper.noise, scale=False)
    policies = cli.paper.paper_policies(paper) | {"arm": cb.policies.best_mix(env, one_arm=True)}
    job = paper.horizon, paper.budgets, paper.trials, paper.seed
    note = f"{data.name}, {len(queries.labels):,} queries"
    results, table = cb.sweep(env, policies, *job, stop=paper.stop, note=note), {}
    for i, budget in enumerate(paper.budgets):
        reward = {name: results.reward.sel(policy=name).values[i] for name in policies}
        columns = {label: reward[name] for name, label in NAMES.items()}
        columns["AUPD less PGD, paired"] = reward["aupd"] - reward["pgd_adaptive"]
        columns["Best arm, knowing the means"] = reward["arm"]
        row = {label: with_interval(values, 0) for label, values in columns.items()}
        table[f"{budget:,}"] = row | {"Tν": results.fluid_value.values[i].mean()}
    record("paper/figure_1", "B", table, "{:,.0f}")
    shown = results.sel(policy=[*NAMES])
    panels = cli.output.each(cb.plots.reward, shown, "budget")
    cli.output.write_panels(shown, [panels], FIGURES / "paper.png")


if __name__ == "__main__":
    main()
