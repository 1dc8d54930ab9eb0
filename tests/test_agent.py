import json
import math
import queue
import subprocess
import sys
import threading
import time
from dataclasses import replace
from pathlib import Path

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import cbwk_jax as cb
from cbwk_jax import envs, oracles, policies
from cbwk_jax.core.program_hashes import digest
from cbwk_jax.migrations.agents import _former_parts, with_first_defaults
from cbwk_jax.migrations.former_states import as_format_7, as_format_8
from cbwk_jax.oracles._root import Root
from cbwk_jax.types import Decision, Policy, Scaling
from tests.cases import PLAYERS
from tests.helpers import linear_arrays, linear_table, one_run
from tests.own_parts import RELEASED

T, BUDGETS, ENV = 70, [25, 30], linear_table()
FEATURES, *MEANS = linear_arrays()
OUTCOMES = np.dstack(MEANS)
BLIND = {name: policy for name, policy in PLAYERS.items() if not policy.sees_means}
BLIND["forecast"] = policies.resolving(oracles.ridge(), forecast=ENV, every=9)
AUPD, SAMPLE = PLAYERS["aupd"], Path(__file__).parent / "samples" / "agent-format-1"
pytestmark = pytest.mark.filterwarnings("ignore:choices are expiring")
LAYOUTS = json.loads(SAMPLE.with_name("agent-layouts.json").read_text())


def agent_of(policy=AUPD, budgets=BUDGETS, **options):
    return cb.Agent(policy, ENV.spec, T, budgets, **options)


def layout(agent):
    """As in formats 1 to 4. `test_root.py` holds the blocks that format 5 cuts a root into."""
    parts = _former_parts(as_format_7(as_format_8(agent._rounds.compiled.agent.state)))
    return digest(repr([(x.whole() if isinstance(x, Root) else x).shape for x in parts]).encode())


def outcome(t, arm):
    reward, *cost = OUTCOMES[t % 30, arm] if arm < 4 else [0, 0, 0]
    return {"reward": reward, "cost": cost}


def play(agent, until, lag=0):
    """With a `lag`, costs come that late and rewards twice so, but some never do."""
    arms = []
    for t in range(agent.rounds, until):
        arms.append(agent.act(FEATURES[t % 30], row=t % 30).arm)
        for made, part in [(t - lag, "cost"), (t - 2 * lag, "reward")]:
            for id, choice in list(agent._rounds.open.items()):
                if choice.round == made and not (lag and made % 7 == 3):
                    agent.learn(id, **{part: outcome(made, choice.arm)[part]})
    return arms


def rounds_followed(trace, agent, delay=0):
    """It may differ only where this round, and those on their way, could use what is left."""
    for t, (row, arm) in enumerate(zip(trace.context, trace.action, strict=True)):
        left, choice = min(agent.remaining), agent.act(FEATURES[row], row=row)
        if choice != (t, arm, pytest.approx(trace.probability[t], abs=1e-3)):
            assert left < 1.5 + 0.4 * delay
            break
        if t >= delay:
            agent.learn(t - delay, trace.reward_seen[t - delay], trace.cost_seen[t - delay])
    return t


@pytest.mark.thorough(name=set(BLIND) - {"aupd", "auto", "uniform"})
@pytest.mark.parametrize("name", BLIND)
def test_it_makes_the_simulators_decisions_and_carries_on_from_a_save(name, tmp_path):
    policy, path = BLIND[name], tmp_path / "agent"
    trials = cb.run_trials(ENV, policy, T, [[8, 12], BUDGETS], 4, 5, trace=True)
    assert rounds_followed(one_run(trials, budget=1), agent_of(policy, seed=5)) > 25

    assert layout(agent_of(policy)) == LAYOUTS["3"][name], "saved agents need a migration"
    unbroken, broken = agent_of(policy, expire_after=9), agent_of(policy, expire_after=9)
    arms = [broken.act(FEATURES[0], row=0).arm]  # its round has yet to end
    for until in [*sorted(np.random.default_rng(0).integers(T, size=3)), 2 * T]:
        broken.save(path)
        broken = cb.Agent.load(path, policy)
        arms += play(broken, until, lag=2)
    assert arms == play(unbroken, 2 * T, lag=2) and len(set(arms)) > 1
    assert (broken.spent, broken.held) == (unbroken.spent, unbroken.held)
    np.testing.assert_equal(*(x._rounds.compiled.arrays() for x in (broken, unbroken)))


@pytest.mark.thorough(name=["auto", "resolving"])
@pytest.mark.parametrize("name", ["pid", "auto", "resolving"])
def test_it_follows_the_simulator_through_delays_and_periods(name):
    late, rules = envs.delayed(ENV, reward=3, cost=3), {"periods": 2, "carry_over": True}
    policy = policies.pid(oracles.ridge(), kp=2) if name == "pid" else BLIND[name]
    trials = cb.run_trials(late, policy, T, [58, 22], trace=True, **rules)
    for i, (budget, least) in enumerate([(58, T // 2 + 9), (22, 12)]):
        agent = agent_of(policy, budget, **rules)
        assert rounds_followed(one_run(trials, i), agent, delay=3) > least


SAVER = """
import sys
from tests.test_agent import *
agent = agent_of(budgets=[1e6, 1e6])
while True:
    play(agent, agent.rounds + 1, lag=2)
    agent.save(sys.argv[1])
"""


@pytest.mark.thorough
def test_a_process_killed_while_it_saves_leaves_a_whole_file(tmp_path):
    for i, wait in enumerate([0.013, 0.1, 0.27]):
        path = tmp_path / str(i)
        with subprocess.Popen([sys.executable, "-c", SAVER, path], cwd=SAMPLE.parents[2]) as saver:
            while not path.exists() and saver.poll() is None:
                time.sleep(0.01)
            time.sleep(wait)
            saver.kill()
        agent = cb.Agent.load(path, AUPD)
        start, unbroken = agent.rounds, agent_of(budgets=[1e6, 1e6])
        assert play(agent, start + 50, lag=2) == play(unbroken, start + 50, lag=2)[start:]


@pytest.mark.parametrize("seed", range(3))
def test_four_threads_with_lost_and_reordered_feedback_never_overspend(seed):
    greatest, budgets = OUTCOMES[..., 1:].max(axis=0), [1500.0, 1600.0]
    agent = agent_of(PLAYERS["uniform"], budgets, greatest_cost=greatest, expire_after=1000)
    mail, real, booked, sizes = queue.PriorityQueue(), {}, {}, []

    def work(random):
        for _ in range(1500):
            if (choice := agent.act(FEATURES[0])).arm is not None:
                real[choice.id] = outcome(random.integers(30), choice.arm)
                booked[choice.id] = greatest[choice.arm] if choice.arm < 4 else [0, 0]
                for part in (part for part in ("reward", "cost") if random.random() < 0.9):
                    mail.put((choice.id + random.integers(2000), choice.id, part))
            sizes.append((len(agent.open_ids), min(agent.remaining)))
            while mail.qsize() > 2000:
                _, id, part = mail.get()
                agent.learn(id, **{part: real[id][part]})
                booked.update({id: real[id]["cost"]} if part == "cost" else {})

    threads = [
        threading.Thread(target=work, args=[np.random.default_rng([seed, i])]) for i in range(4)
    ]
    before = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        for step in (threading.Thread.start, threading.Thread.join):
            list(map(step, threads))
    finally:
        sys.setswitchinterval(before)
    assert agent.rounds == len(sizes) == 6000 > len(real) > 2000
    assert 900 < max(sizes)[0] <= 1000 and min(left for _, left in sizes) >= 0
    for k, budget in enumerate(budgets):
        assert math.fsum(x["cost"][k] for x in real.values()) <= budget
        total = math.fsum(cost[k] for cost in booked.values())
        assert agent.spent[k] + agent.held[k] == pytest.approx(total, rel=1e-14)
        assert agent.remaining[k] == pytest.approx(budget - total, abs=1e-11)


def test_the_books_by_hand():
    greatest = {arm: [0.1, 0.1] if arm == 1 else [5, 5] for arm in (1, 3, 2, 0)}
    agent = agent_of(PLAYERS["fixed"], [1, 9], greatest_cost=greatest, expire_after=11)
    assert [agent.act(FEATURES[0]).id for _ in range(11)] == [*range(10), None]
    with pytest.warns(match="passed greatest_cost"):
        agent.learn(3, cost=[0.0, 0.5])
    assert agent.act(FEATURES[0]) == (11, 1, 1.0) and agent.open_ids == [*range(1, 10), 11]
    np.testing.assert_allclose([agent.spent, agent.held], [[0.1, 0.6], [0.9, 0.9]])
    agent.refill([5, 5])
    agent.learn(11, 1, [0.05, 0.05])
    assert (agent.remaining, agent.spent) == ([5, 5], pytest.approx([0.15, 0.65]))


def test_a_period_gets_its_share_and_what_carries_over():
    for carry_over, left in [(False, 10), (True, 10 + 10 - 0.25 * 35)]:
        agent = agent_of(PLAYERS["fixed"], 20, periods=2, carry_over=carry_over)
        for _ in range(35):
            agent.learn(agent.act(FEATURES[0]).id, 0, [0.25, 0])
        agent.learn(agent.act(FEATURES[0]).id, 0, [0, 0])
        assert agent.remaining[0] == left
    with pytest.raises(ValueError, match="refills by itself"):
        agent.refill()


def test_it_keeps_to_the_available_arms_and_logs_them(tmp_path):
    agent, random = (
        agent_of(PLAYERS["uniform"], 999, log=tmp_path / "a.jsonl"),
        np.random.default_rng(0),
    )
    masks = random.random((300, 4)) < 0.3
    choices = [agent.act(FEATURES[0], available=mask) for mask in masks]
    assert all([*mask, True][choice.arm] for mask, choice in zip(masks, choices, strict=True))
    np.testing.assert_allclose([x.probability for x in choices], 1 / (1 + masks.sum(axis=1)), 1e-6)
    for choice in choices:
        agent.learn(choice.id, **outcome(0, choice.arm))
    log = cb.read_log(tmp_path / "a.jsonl", spec=ENV.spec)
    assert log.arms.tolist() == [x.arm for x in choices] and (log.available == masks).all()
    np.testing.assert_allclose(log.features, FEATURES[[0] * 300], 1e-6)
    np.testing.assert_allclose(log.outcomes, np.pad(OUTCOMES[0], ((0, 1), (0, 0)))[log.arms])


@pytest.mark.thorough(name=["auto", "pid"])
@pytest.mark.parametrize("name", ["paced", "resolving", "auto", "pid"])
def test_it_paces_to_a_revised_forecast_past_the_horizon_and_after_a_refill(name):
    agent = agent_of(BLIND[name], 100)
    play(agent, 20)
    agent.revise(1000)
    play(agent, 500)
    assert 0.3 < max(agent.spent) / 100 < 0.75
    play(agent, 1000)
    assert 0.9 < max(agent.spent) / 100 < 1.01
    play(agent, 1200)
    agent.refill(200, horizon=2000)
    play(agent, 2200)
    assert 0.35 < min(agent.remaining) / 200 < 0.65


def test_a_lost_first_cost_does_not_hold_autos_prices_still():
    agent = agent_of(BLIND["auto"])
    agent.act(FEATURES[0])
    first = agent._rounds.compiled.agent.state.prices.copy()
    play(agent, 9)
    assert (agent._rounds.compiled.agent.state.prices != first).all()


def books_and_state(agent):
    rounds = agent._rounds
    return repr((rounds.accounts, rounds.clock, rounds.open)), jax.tree.map(
        np.copy, rounds.compiled.arrays()
    )


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda a: a.learn(99, 1), "no choice has the id 99"),
        (lambda a: a.learn(None, 1), "no choice has the id None"),
        (lambda a: a.learn(0, 1), "choice 0 has the reward .* already, so it cannot be 1.0"),
        (lambda a: a.learn(1, 1, [0, 0]), "choice 1 has the reward 0.5 already"),
        (lambda a: a.learn(2), "needs a reward, a cost or both"),
        (lambda a: a.learn(2, math.nan, [0, 0]), "reward must be finite"),
        (lambda a: a.learn(2, 1, [0, math.inf]), "cost must be finite"),
        (lambda a: a.learn(2, 1e30), "reward must be less than 1e"),
        (lambda a: a.learn(2, [1, 2]), "reward must be one number"),
        (lambda a: a.learn(2, "1"), "reward must be a number"),
        (lambda a: a.learn(2, 1, 0.5), "cost must be 2 number"),
        (lambda a: a.act(FEATURES[0, 0]), r"shape \[4, 3\], got \[3\]"),
        (lambda a: a.act(FEATURES[0] * np.nan), r"features\[0, 0\] must be finite"),
        (lambda a: a.act(FEATURES[0] + 1e20), "must be at most 1e"),
        (lambda a: a.act({"task": "code"}), "needs encoder="),
        (lambda a: a.act(FEATURES[0], available=[0, 1, 2, 3]), "4 booleans"),
        (lambda a: a.revise(0), "horizon must be from 1"),
        (lambda a: a.refill([1, -1]), "must be at least 0"),
        (lambda a: agent_of(PLAYERS["exact"]), "sees true means"),
        (lambda a: agent_of(budgets=[1, 2, 3]), "each of 2 resource"),
        (lambda a: agent_of(greatest_cost=[1, 2, 3]), "greatest_cost must have shape"),
        (lambda a: agent_of(past=(FEATURES, [0], [0], [[0, 0]])), "must have the shapes"),
        (lambda a: agent_of(log="choices.csv"), "ends in .jsonl"),
    ],
)
def test_a_bad_call_names_its_cause_and_changes_nothing(call, message):
    agent = agent_of()
    play(agent, 1)
    agent.learn(agent.act(FEATURES[1]).id, reward=0.5)
    agent.act(FEATURES[2])
    before = books_and_state(agent)
    with pytest.raises(ValueError, match=message):
        call(agent)
    np.testing.assert_equal(books_and_state(agent), before)


def test_load_refuses_another_policy_and_save_another_file(tmp_path):
    agent, path, other = agent_of(), tmp_path / "agent", tmp_path / "notes.txt"
    agent.save(path)
    with pytest.raises(ValueError, match=r"another policy: policy.v_scale was 1 and is now 2"):
        cb.Agent.load(path, policies.aupd(oracles.ridge(), v_scale=2))
    other.write_text("keep")
    with pytest.raises(ValueError, match="other than an agent"):
        agent.save(other)
    data = path.read_bytes()
    for broken, message in [
        (data[:-99], "cut short"),
        (data.replace(b"horizon", b"horiz0n"), "damaged"),
    ]:
        path.write_bytes(broken)
        with pytest.raises(ValueError, match=message):
            cb.Agent.load(path, AUPD)
    assert other.read_text() == "keep"


def own_policy(offset):
    @cb.component
    class Counting(Policy):
        """Its eigenvalues keep it off the kernel."""

        def init(self, problem, draws):
            return 0

        def decide(self, problem, state, observation, draws):
            chance = jnp.linalg.eigvalsh(jnp.eye(2) / (1 + state))[0]
            return Decision((state + offset) % 4, 0.0, jnp.zeros(2), chance)

        def update(self, problem, state, observation, decision, feedback):
            return state + (feedback.reward > 0) * (feedback.cost[0] > 0)

    return Counting()


def test_a_users_policy_hears_whole_outcomes_and_is_known_by_its_code(tmp_path):
    agent = agent_of(policy := own_policy(1))
    agent.learn(agent.act(FEATURES[0]).id, reward=1)
    assert agent.act(FEATURES[0]).arm == 1
    agent.save(tmp_path / "a")
    agent = cb.Agent.load(tmp_path / "a", policy)
    agent.learn(0, cost=[1, 0])
    assert agent.act(FEATURES[0]).arm == 2
    with pytest.raises(RuntimeError, match="an arm that it cannot: 2"):
        agent.act(FEATURES[0], available=np.arange(4) == 0)
    with pytest.raises(ValueError, match="its code, or a value that it reads, has changed"):
        cb.Agent.load(tmp_path / "a", own_policy(2))
    with pytest.raises(ValueError, match="cannot start from past data"):
        agent_of(policy, past=(FEATURES[:1], [0], [0], [[0, 0]]))


@pytest.mark.parametrize("oracle", [oracles.ridge(beta=0), oracles.logistic(beta=0, growth=4)])
def test_it_starts_from_past_data_without_paying_for_it(oracle):
    random = np.random.default_rng(0)
    rows, arms = random.integers(30, size=300), random.integers(5, size=300)
    values = np.pad(OUTCOMES, ((0, 0), (0, 1), (0, 0)))[rows, arms]
    past = FEATURES[rows], arms, values[:, 0], values[:, 1:]
    agent = agent_of(policies.greedy(oracle), 999, past=past)
    assert agent.spent == [0, 0]
    chosen = play(agent, 60)
    shortfall = MEANS[0].max(axis=1) - MEANS[0][np.arange(60) % 30, chosen].reshape(2, 30)
    assert shortfall.mean() < 0.002 < 0.02 < (MEANS[0].max(axis=1) - MEANS[0][:, 0]).mean()


@pytest.mark.parametrize("moves", [False, True], ids=["file", "store"])
@pytest.mark.parametrize(
    ("version", "name", "spent", "arms"),
    [
        (1, "auto", None, "3344434403"),
        (2, "aupd", 24.856620935, "33012322203"),
        (3, "paced", 21.382698672, "3321434403444233440214432"),
        (4, "paced", 19.582344245, "33214344233242434403"),
    ],
)
def test_the_stored_samples_open_and_carry_on(version, name, spent, arms, moves, tmp_path):
    """Each was saved after `play(agent, 30, lag=2)`. Its own release then chose these arms.

    `auto`'s rule has changed since, so for it they are only the first few.
    """
    path, store = SAMPLE.with_name(f"agent-format-{version}"), moves and tmp_path / "a.db"
    agent = cb.Agent.load(path, BLIND[name], store=store or None)
    assert (agent.rounds, agent.spec.n_actions, agent.open_ids) == (30, 5, [24, 26, 27, 28, 29])
    for id, choice in list(agent._rounds.open.items()):
        agent.learn(id, **outcome(id, choice.arm))
    if moves:
        agent = cb.Agent.load(path, BLIND[name], store=store)
    assert "".join(map(str, play(agent, 30 + len(arms)))) == arms
    assert spent is None or agent.spent[0] == pytest.approx(spent, abs=1e-8)


@pytest.mark.parametrize("name", ["resolving", "waiting", "pacing"])
def test_each_kind_of_open_choice_from_the_release_is_learned_from(name):
    """The release saved each after `play(agent, 30, lag=2)`, and no outcome is lost or repeated."""
    policy = RELEASED[name]
    agent = cb.Agent.load(SAMPLE.with_name(f"agent-format-1-{name}"), policy)
    unbroken = agent_of(policy, 99, expire_after=9)
    assert len(agent.open_ids) > 4
    arms = play(agent, 60, lag=2), play(unbroken, 60, lag=2)[30:]
    states = [x._rounds.compiled.agent.state for x in (agent, unbroken)]
    if name == "pacing":  # it waited for whole outcomes, and so had played other arms
        states = [(x.pace, [counts.sum() for counts, _ in x.learned]) for x in states]
    else:
        assert arms[0] == arms[1]
        states = [x.learned for x in states]
    chex.assert_trees_all_close(*states, rtol=1e-3, atol=1e-4)


@pytest.mark.thorough
@pytest.mark.parametrize("name", BLIND)
def test_format_1_has_the_layout_of_the_first_defaults(name):
    scaling = Scaling(ENV.spec.scaling.centre, ENV.spec.scaling.gain)
    spec = replace(ENV.spec, scaling=scaling, bulk=None)
    assert (
        layout(cb.Agent(with_first_defaults(BLIND[name]), spec, T, BUDGETS)) == LAYOUTS["1"][name]
    )


def route(agent, n):
    choices = []
    for t in range(n):
        choice = agent.act({"task": "code"})
        agent.learn(choice.id, reward=0.3 * ((choice.arm + t) % 4), cost=0.004 * choice.arm)
        choices.append(choice.arm)
    return choices


def test_the_manuals_agent_from_the_release_loads_with_the_same_call_and_carries_on(tmp_path):
    """The release saved it, and then chose these arms."""
    policy = policies.in_unit_ranges(policies.paced(oracles.ridge(prior=[1, 0])))
    agent = cb.Agent.load(SAMPLE.with_name("agent-format-1-manual"), policy)
    assert (agent.rounds, agent.spent) == (1, [pytest.approx(0.002)])
    agent.save(tmp_path / "again")
    for loaded in (agent, cb.Agent.load(tmp_path / "again", policy)):
        assert np.bincount(route(loaded, 400)).tolist() == [0, 138, 177, 85]


def test_a_new_agent_is_never_taken_for_one_with_the_first_defaults(tmp_path):
    agent_of(policies.aupd(oracles.ridge(), units="raw")).save(tmp_path / "raw")
    with pytest.raises(ValueError, match="another policy: .*units was"):
        cb.Agent.load(tmp_path / "raw", AUPD)


def test_a_spec_without_a_scaling_takes_one_from_past_data():
    past = 1e6 * FEATURES, np.zeros(30), MEANS[0][:, 0], MEANS[1][:, 0]
    agent = cb.Agent(AUPD, replace(ENV.spec, scaling=None), T, BUDGETS, past=past)
    np.testing.assert_allclose(agent.spec.scaling.sizes, 1e6, rtol=0.2)
