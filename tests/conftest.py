import contextlib
import functools
import gc
import os
import warnings
from pathlib import Path

import jax
import pytest
from hypothesis import settings

import cbwk_jax as cb
from cbwk_jax.kernel import program
from cbwk_jax.kernel.cpu import native
from cbwk_jax.kernel.gpu import layouts
from cbwk_jax.runners import choice, devices
from cbwk_jax.runners.cpu import verification
from tests import gpu, lanes, postgres

# Three devices, so that most numbers of trials need padding.
jax.config.update("jax_num_cpu_devices", 3)
# XLA's older code generator, unoptimised, compiles in half the time. `users_xla` keeps the default
# one, as do all tests if XLA_FLAGS is set. Later versions may refuse the flags.
QUICK_XLA = "--xla_cpu_use_fusion_emitters=false --xla_backend_optimization_level=0"
if jax.__version_info__ < (0, 11):
    os.environ.setdefault("XLA_FLAGS", QUICK_XLA)
jax.config.update("jax_traceback_in_locations_limit", 0)  # only XLA's own profiler reads those
gc.set_threshold(200_000, 20, 1000)  # tracing makes many objects, and little garbage
settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=25)
settings.load_profile("seeded")

OPTIMISATION = native.OPTIMISATION
MOST_EMULATED_ROUNDS = 5000
SHARED = Path(__file__).parents[2] / "shared" / "data"


@pytest.fixture(autouse=True, scope="session")
def _own_cache_folder(tmp_path_factory):
    own = tmp_path_factory.getbasetemp()
    common = own.parent if "PYTEST_XDIST_WORKER" in os.environ else own  # workers share kernels
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(common / "cache"))
        patch.setenv("MPLBACKEND", "agg")
        yield


@pytest.fixture
def users_xla(monkeypatch):
    """For the processes that a test starts."""
    jax.block_until_ready(jax.numpy.ones(2))  # this process reads its flags once
    monkeypatch.setenv("XLA_FLAGS", os.environ.get("XLA_FLAGS", "").replace(QUICK_XLA, ""))


def pytest_addoption(parser):
    parser.addoption("--as-gpu", action="store_true", help="take a GPU's code paths on the CPU")
    parser.addoption("--thorough", action="store_true", help="also run the costly tests")


def pytest_collection_modifyitems(config, items):
    """`thorough` marks a whole test, or with keywords, its cases that have one of these values."""

    def is_costly(item):
        given = getattr(item, "callspec", None)
        return any(
            all(given.params[name] in values for name, values in mark.kwargs.items())
            for mark in item.iter_markers("thorough")
        )

    # These edit parts, which clears JAX's caches, so the tests that share those come first.
    items.sort(key=lambda item: item.path.name in ("test_guards.py", "test_identity.py"))
    gc.freeze()
    if config.getoption("--thorough"):
        lanes.TARGETS += lanes.ALONE, lanes.IN_GROUPS
    else:
        native.OPTIMISATION = 0
        config.hook.pytest_deselected(items=[item for item in items if is_costly(item)])
        items[:] = [item for item in items if not is_costly(item)]


@pytest.fixture
def as_gpu(monkeypatch):
    """A card runs its paths itself."""
    if jax.default_backend() == "cpu":
        gpu.pretend(monkeypatch)


def _only_if_short(runner, segment, engine, job, runs_at_once, own=choice._on_gpu_kernel):
    is_long = engine == "auto" and runs_at_once * job.horizon > MOST_EMULATED_ROUNDS
    return None if is_long else own(runner, segment, engine, job, runs_at_once)


@pytest.fixture(autouse=True)
def _everything_as_gpu(request, monkeypatch):
    """Emulating every run in a warp would take hours, so only the GPU's own tests do."""
    is_own = {"on_cpu", "reference_on_cpu", "as_gpu"} & {*request.fixturenames}
    if request.config.getoption("--as-gpu") and not is_own:
        request.getfixturevalue("as_gpu")
        monkeypatch.setattr(layouts, "MANY_RUNS", 0)
        monkeypatch.setattr(choice, "_on_gpu_kernel", _only_if_short)


@pytest.fixture
def compared_with_jax():
    """For tests of that check. The others spare its compiling, unless they are thorough."""


def _only_if_refused(segment, kernel, job, policy, card, most_runs):
    kernel.check(card)


@pytest.fixture(autouse=True)
def _not_compared_with_jax(request, monkeypatch):
    if "compared_with_jax" not in request.fixturenames and not request.config.option.thorough:
        monkeypatch.setattr(verification, "has_users_code", lambda *parts: False)
        monkeypatch.setattr(choice, "verify_on_card", _only_if_refused)


@pytest.fixture
def optimised(monkeypatch):
    """The kernel as users get it. Unless they are thorough, other tests skip LLVM's optimising."""
    monkeypatch.setattr(native, "OPTIMISATION", OPTIMISATION)


@pytest.fixture
def on_cpu():
    """For tests of the CPU's own kernel."""
    if jax.default_backend() != "cpu":
        pytest.skip("this needs JAX_PLATFORMS=cpu")


@pytest.fixture
def reference_on_cpu():
    """For tests of the compiler, which follows the CPU's XLA where a card's differs."""
    with jax.default_device(jax.devices("cpu")[0]):
        yield


@pytest.fixture(params=["kernel", "scan"])
def engine(request, monkeypatch):
    """Runs a test on each engine, which becomes the default of the package's functions."""
    solvers = ["fluid_value", "slater_margin"] * devices.on_cpu(jax.devices())
    for name in ("run_trials", "sweep", *solvers):
        monkeypatch.setattr(cb, name, functools.partial(getattr(cb, name), engine=request.param))
    return request.param


@pytest.fixture(scope="session")
def shared():
    if not SHARED.is_dir():
        pytest.skip("the real data in ../shared/data is absent")
    return SHARED


@pytest.fixture(scope="session")
def server():
    if postgres.programs() is None:
        pytest.skip("this needs PostgreSQL's initdb and pg_ctl")
    with postgres.running() as running:
        yield running


@pytest.fixture(scope="session")
def pooler(server):
    if postgres.pgbouncer() is None:
        pytest.skip("this needs PgBouncer")
    with postgres.pooling(server) as port:
        yield port


@pytest.fixture(params=["sqlite", "postgresql", "pgbouncer"])
def store(request, tmp_path):
    """The place of an agent's store, of each kind."""
    if request.param == "sqlite":
        return str(tmp_path / "agent.db")
    url = request.getfixturevalue("server").database()
    is_pooled = request.param == "pgbouncer"
    return f"{url}&port={request.getfixturevalue('pooler')}" if is_pooled else url


@pytest.fixture(scope="session")
def mslr(shared):
    with warnings.catch_warnings(action="ignore"):
        return cb.data.read_ranking(shared / "mslr-181-queries.txt.gz")


@pytest.fixture
def compilations(monkeypatch):
    """A context manager whose list gains an entry for each program or kernel that is compiled."""

    @contextlib.contextmanager
    def count():
        seen = []

        def listen(event, duration, **details):
            if event.endswith("backend_compile_duration"):
                seen.append(details.get("fun_name"))

        def kernel(*args, kernel=program.Kernel):
            seen.append("kernel")
            return kernel(*args)

        monkeypatch.setattr(program, "Kernel", kernel)
        jax.monitoring.register_event_duration_secs_listener(listen)
        try:
            yield seen
        finally:
            jax.monitoring.unregister_event_duration_listener(listen)

    return count
