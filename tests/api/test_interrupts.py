"""Ctrl-C stops the work at once, and leaves the library usable."""

import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import contextmanager

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest

import bayesfound as bf

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="Sends POSIX signals.")

GENEROUS_SECONDS = 20


@pytest.fixture(autouse=True)
def ordinary_ctrl_c():
    """A test run that was started in the background ignores the signal."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


def assert_still_fits(line):
    assert bf.Model("y ~ x", line, priors="flat").map().coef["x"] == pytest.approx(1.98)


@pytest.mark.parametrize(
    "fit",
    [
        lambda program: program.map(),
        lambda program: program.sample(chains=1),
    ],
    ids=["map", "sample"],
)
def test_ctrl_c_does_not_wait_for_compiled_code(line, fit):
    caught, late = threading.Event(), []

    def stuck():
        if not caught.is_set():
            os.kill(os.getpid(), signal.SIGINT)
            late.append(not caught.wait(GENEROUS_SECONDS))

    def program(y):
        jax.debug.callback(stuck)
        numpyro.sample("y", dist.Normal(numpyro.sample("mean", dist.Normal())), obs=y)

    with pytest.raises(KeyboardInterrupt):
        fit(bf.Program(program, np.ones(3)))
    caught.set()

    assert bf.Program(program, np.ones(3)).map().values["mean"] == pytest.approx(0.75)
    assert not any(late)
    assert_still_fits(line)


@contextmanager
def interrupted(after):
    """Expect the work inside to be stopped, and then to use no more of the processor."""
    sent = []

    def press():
        sent.append(time.monotonic())
        os.kill(os.getpid(), signal.SIGINT)

    (timer := threading.Timer(after, press)).start()
    try:
        with pytest.raises(KeyboardInterrupt):
            yield
    finally:
        timer.cancel()
    assert time.monotonic() - sent[0] < GENEROUS_SECONDS
    while time.monotonic() - sent[0] < 3 * GENEROUS_SECONDS:
        used = time.process_time()
        time.sleep(0.25)
        if time.process_time() - used < 0.02:
            return
    pytest.fail("The work went on.")


@pytest.fixture(scope="module")
def many():
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.normal(size=(20_000, 3)), columns=["a", "b", "c"])
    y = np.sin(2 * table.a) + table.b + rng.normal(size=len(table))
    return table.assign(y=y, hit=(y > 0) * 1, g=np.arange(len(table)) % 2000)


ENGINES = {
    "collapsed": ("y ~ s(a) + s(b)", "gaussian", lambda model: model.sample(100_000)),
    "joint proposals": ("hit ~ a + b", "bernoulli", lambda model: model.sample(100_000)),
    "sweeps": ("hit ~ horseshoe(a, b, c)", "bernoulli", lambda model: model.sample(100_000)),
    "nuts": ("hit ~ s(a)", "bernoulli", lambda model: model.sample(engine="nuts", warmup=10**6)),
    "mode": ("hit ~ s(a) + (1|g)", "bernoulli", bf.Model.map),
    "dual": ("hit ~ gp(a, b, width=1, lam=0.01)", "hinge", bf.Model.map),
    "network": ("y ~ nn(a, b)", "gaussian", bf.Model.map),
    "lasso": ("y ~ lasso(a, b, c)", "laplace", bf.Model.map),
    "prediction": ("y ~ s(a)", "gaussian", lambda model: model.sample(seed=0).predict()),
}


@pytest.mark.parametrize(
    "engine", [pytest.param(e, marks=[pytest.mark.long] * (e != "collapsed")) for e in ENGINES]
)
def test_ctrl_c_stops_every_engine(many, line, engine):
    formula, family, work = ENGINES[engine]
    model = bf.Model(formula, many, family=family)

    with interrupted(after=1 if engine == "collapsed" else 5):
        while True:
            work(model)

    assert_still_fits(line)


def test_the_command_exits_with_130_and_says_nothing(many, tmp_path):
    many.to_csv(tmp_path / "rows.csv")
    code = "from bayesfound.cli import main; print(flush=True); raise SystemExit(main())"
    arguments = "fit", "rows.csv", "hit ~ horseshoe(a, b, c)", "--family", "bernoulli"
    command = [sys.executable, "-c", code, *arguments, "--draws", "100000", "--save", "fit.nc"]
    settings = os.environ | {"XDG_CACHE_HOME": str(tmp_path / "cache")}
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}

    with subprocess.Popen(command, cwd=tmp_path, env=settings, **streams) as child:
        try:
            child.stdout.readline()
            time.sleep(2)
            child.send_signal(signal.SIGINT)
            printed = child.communicate(timeout=GENEROUS_SECONDS)
        finally:
            child.kill()

    assert (child.returncode, printed) == (130, (b"", b""))
    assert set(os.listdir(tmp_path)) <= {"rows.csv", "cache"}
