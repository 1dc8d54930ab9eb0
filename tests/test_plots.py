"""The figures: what they draw, that it fits, and their files."""

import itertools

import matplotlib
import numpy as np
import pytest
from matplotlib import pyplot
from matplotlib.figure import Figure
from scipy import stats

import cbwk_jax as cb
from cbwk_jax.cli import dispatch
from tests.helpers import linear_table, one_context

LONG = "example-provider/{}-instruct-2026-03-preview-long-context-fp8"
ENV = one_context([0.3, 0.6, 0.9], [0.1, 0.5, 1.0], arm_names=[LONG.format(n) for n in "abc"])


@pytest.fixture(autouse=True)
def _close_figures():
    yield
    pyplot.close("all")


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    """12 policies with long names: the arm is (i + j) mod 3."""
    grid = cb.grid(lambda i, j: cb.policies.fixed((i + j) % 3), i=[0, 1, 2], j=[0, 1, 2, 3])
    budgets = {"√T": lambda T: T**0.5, "T/2": lambda T: T / 2}
    out, policies = tmp_path_factory.mktemp("study"), {LONG.format("p"): grid}
    return cb.study({"$one": ENV}, policies, [20, 40], budgets, 2, out=out, progress=False), out


def test_plots_draw_the_results_on_the_users_axes():
    policies = {"_$x_{$": cb.policies.aupd(cb.oracles.ridge())}
    results = cb.sweep(linear_table(), policies, 50, [5, 12], 6, progress=False)
    one, figure = results.isel(policy=0, budget=1, resource=1), Figure()
    names = "reward", "regret", "spending", "queues", "stopping", "arm_shares"
    axes = dict(zip(names, figure.subplots(6), strict=True))
    for name, ax in axes.items():
        options = {"resource": "resource 1"} if name in ("spending", "queues") else {}
        assert getattr(cb.plots, name)(results, budget=12, ax=ax, **options) is ax
    figure.draw_without_rendering()
    for name, curve in {
        "reward": "reward",
        "spending": "spent",
        "queues": "queue",
    }.items():
        np.testing.assert_array_equal(axes[name].lines[0].get_ydata(), one[f"curve_{curve}"])
        assert axes[name].get_legend().get_texts()[0].get_text() == "_$x_{$"
    band = axes["reward"].collections[0].get_paths()[0].vertices
    assert band[band[:, 0] == 50, 1].max() == pytest.approx(
        stats.ttest_1samp(one.reward, 0).confidence_interval().high, rel=1e-5
    )
    assert list(axes["spending"].lines[1].get_ydata()) == [0, 12]
    rounds, running = axes["stopping"].lines[0].get_data()
    np.testing.assert_allclose(running, (one.rounds.values >= rounds[:, None]).mean(1))
    np.testing.assert_allclose(
        [bar.get_width() for bar in axes["arm_shares"].patches], one.pulls / one.rounds.mean()
    )
    with pytest.raises(ValueError, match=r"budget must be one of \[5.0, 12.0\]"):
        cb.plots.reward(results)


def test_spending_ahead_does_not_look_like_a_lead(study):
    results = study[0].isel(policy=[2])  # earns 0.9 at cost 1, and stops at round 20 of 40
    rounds, regret = cb.plots.regret(results, budget=20.2, horizon=40).lines[0].get_data()
    assert results.curve_regret.sel(horizon=40, budget="T/2", round=20) == pytest.approx(-6)
    np.testing.assert_allclose(regret, np.minimum(rounds, 20) * (24 / 20 - 0.9), atol=1e-3)
    with pytest.raises(ValueError, match="budget must be one of"):
        cb.plots.regret(results, budget=22, horizon=40)


def test_queues_and_prices_have_their_own_axes():
    policies = {"aupd": cb.policies.aupd(cb.oracles.ridge()), "arm": cb.policies.fixed(0)}
    results = cb.sweep(linear_table(), policies, 50, [5, 12], 6, progress=False)
    queues, prices = (
        p(results, budget=5, resource="resource 0") for p in (cb.plots.queues, cb.plots.prices)
    )
    assert (len(queues.lines), len(prices.lines)) == (1, 2)
    np.testing.assert_allclose(
        queues.lines[0].get_ydata(), 0.1 * 50**0.5 * prices.lines[0].get_ydata(), rtol=1e-5
    )


def test_a_price_in_unit_ranges_is_no_queue():
    policies = {
        name: cb.policies.in_unit_ranges(getattr(cb.policies, name)(cb.oracles.exact()))
        for name in ("pid", "aupd")
    }
    results = cb.study({"e": ENV}, policies, [20], {"b": 5}, progress=False)
    assert [text.get_text() for text in cb.plots.queues(results).get_legend().texts] == ["aupd"]


def test_growth_frontier_and_heat_map_show_the_values_worked_by_hand(study):
    results = study[0]
    _, half = cb.plots.growth(results)
    np.testing.assert_allclose(half.lines[0].get_xydata(), [[20, 6], [40, 12]], rtol=1e-4)
    assert half.get_title() == "$one, B = T/2" and half.get_yscale() == "log"
    looks = {(line.get_linestyle(), line.get_marker()) for line in half.lines[:12]}
    assert len(looks) == 12

    lines = [line.get_xydata() for line in cb.plots.frontier(results, horizon=40).lines]
    np.testing.assert_allclose(lines[1], [[6, 7.2], [20, 24]], rtol=1e-5)
    np.testing.assert_allclose(lines[12][1], [20, 24], rtol=1e-4)
    np.testing.assert_allclose(np.vstack(lines[13:]), [[4, 12], [20, 24], [40, 36]], rtol=1e-5)

    ax = cb.plots.heat_map(results, x="j", of="reward", budget="T/2", horizon=40)
    expected = np.array([12, 24, 18])[np.add.outer(range(3), range(4)) % 3]
    np.testing.assert_allclose(ax.images[0].get_array(), expected, rtol=1e-5)
    assert ax.patches[0].get_xy() == (0.5, -0.5)


@pytest.mark.filterwarnings("error")  # Matplotlib warns when a layout collapses
@pytest.mark.parametrize("name", ["reward", "arm_shares", "growth"])
@pytest.mark.thorough(name=["arm_shares", "growth"])
def test_long_names_fit(study, name):
    cell = {} if name == "growth" else {"budget": "√T", "horizon": 20}
    ax = np.ravel(getattr(cb.plots, name)(study[0], **cell))[0]
    figure = ax.figure
    figure.draw_without_rendering()
    (legend,) = figure.legends
    boxes = [legend.get_window_extent(), ax.get_tightbbox()]
    assert all(figure.bbox.padded(1).contains(*p) for box in boxes for p in box.get_points())
    assert not boxes[0].overlaps(boxes[1]) and min(ax.bbox.size) > 2 * figure.dpi
    ticks = [text.get_window_extent() for text in ax.get_yticklabels()]
    assert name != "arm_shares" or not any(a.overlaps(b) for a, b in itertools.pairwise(ticks))


def test_save_embeds_no_type_3_font_and_changes_no_setting(study, tmp_path):
    axes, before = cb.plots.growth(study[0].isel(policy=[0])), dict(matplotlib.rcParams)
    cb.plots.save(axes, tmp_path / "g.pdf")
    cb.plots.save(axes[0], str(tmp_path / "g.SVG"))
    pdf = (tmp_path / "g.pdf").read_bytes()
    assert b"/FontFile2" in pdf and b"/Type3" not in pdf and dict(matplotlib.rcParams) == before
    assert "<svg" in (tmp_path / "g.SVG").read_text()
    with pytest.raises(ValueError, match="such as .pdf"):
        cb.plots.save(axes, tmp_path / "g")


@pytest.mark.thorough
def test_report_takes_a_study_and_panels_wrap(study, monkeypatch, capsys):
    figures = {}
    monkeypatch.setattr("cbwk_jax.cli.output.save", lambda f, path: figures.update({path.name: f}))
    assert dispatch(["report", str(study[1]), "--format", "svg"]) == 0
    assert {"growth.svg", "frontier.svg"} <= {*figures} and "Slope" in capsys.readouterr().out
    assert (study[1] / "growth.csv").read_text().startswith("env,policy,budget,slope,")
    axes = cb.plots._figures.panels(Figure(), [[lambda ax: ax] * 7])
    assert axes[0].get_gridspec().get_geometry() == (3, 3) and len(axes[0].figure.axes) == 7


@pytest.mark.thorough
def test_the_frontier_joins_no_two_arms_by_a_slope():
    env = one_context([0.5, 0.9], [0.01, 1.0])
    policies = {"one": cb.policies.best_mix(env, one_arm=True), "mix": cb.policies.best_mix(env)}
    results = cb.sweep(env, policies, 100, [2, 99], 4, progress=False)
    one, mix = (line.get_path().vertices for line in cb.plots.frontier(results).lines[:2])
    np.testing.assert_allclose(one, [[1, 50], [99, 50], [99, 89.1]], rtol=1e-5)
    assert len(mix) == 2


def test_a_root_sign_reaches_latex_with_its_operand():
    names = {"√T": r"$\sqrt{T}$", "2√(T ln T)%": r"2$\sqrt{\mbox{T ln T}}$\%", "√": r"$\surd$"}
    results = cb.study({"e": ENV}, {"a": cb.policies.fixed(0)}, [20], dict.fromkeys(names, 5))
    table = cb.summary(results, latex=True)
    assert all(f"& {cell} " in table for cell in names.values())
