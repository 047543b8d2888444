"""Checkpoints, signals, full disks and memory."""

import errno
import os
import shutil
import signal
import subprocess
import sys
import time

import jax.numpy as jnp
import numpy as np
import pytest
import straight_lines as lines
from pretended_card import pretend
from typer.testing import CliRunner

import plantjax as pj
from plantjax.cli.commands import app
from plantjax.cli.examples import examples
from plantjax.results import folders
from plantjax.runtime import checkpoint_folders, compiling
from plantjax.runtime.jobs import batched


@pytest.fixture
def calls(monkeypatch):
    """Counts the programs that really run, and can stop the run at one of them."""

    class Calls:
        count, stop = 0, None

    def counted(size, on_device, *rest):
        Calls.count += on_device
        if Calls.count == Calls.stop:
            raise KeyboardInterrupt

    monkeypatch.setattr(compiling.memory, "check_fits", counted)
    monkeypatch.setattr(checkpoint_folders.CheckpointFolder, "wants", lambda *_: True)
    return Calls


def stopped(calls, at, folder, run):
    calls.count, calls.stop = 0, at
    with pytest.raises(KeyboardInterrupt), pj.checkpoint(folder):
        run()
    calls.count, calls.stop = 0, None


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"method": "posterior", "each": "unit"}])
def test_a_resumed_run_repeats_little_and_gives_the_same(calls, tmp_path, options):
    problem = pj.load(lines.write(tmp_path, 12))
    whole, needed = pj.fit(problem, **options), calls.count
    stopped(calls, 3 * needed // 4, tmp_path / "kept", lambda: pj.fit(problem, **options))
    with pj.checkpoint(tmp_path / "kept"):
        resumed = pj.fit(problem, **options)
    assert 0 < calls.count < needed / 2
    assert resumed.estimates.equals(whole.estimates)
    assert not (tmp_path / "kept").exists()


def _halved(shared, job):
    return job / 2


def test_a_run_resumes_on_a_card_whose_last_bits_vary(tmp_path, monkeypatch):
    """Each call is too quick to be kept on a CPU, and takes its input from the one before."""
    pretend(monkeypatch)
    random, computed, compiled = np.random.default_rng(0), [], compiling.Executable.compiled

    def with_varying_bits(executable):
        if executable.loaded is None:
            exact = compiled(executable)

            def call(*arguments):
                computed.append(1)
                return exact(*arguments) * (1 + 1e-13 * random.normal())

            call.memory_analysis = exact.memory_analysis
            executable.loaded = call
        return executable.loaded

    def run(steps):
        found = [batched(_halved, None, np.ones(1), 1)]
        found.append(batched(_halved, None, np.ones(1), 1))  # the same call again
        for _ in range(steps):
            found.append(batched(_halved, None, found[-1] + found[-2], 1))
        return found

    monkeypatch.setattr(compiling.Executable, "compiled", with_varying_bits)
    assert run(0) != run(0)
    with pytest.raises(KeyboardInterrupt), pj.checkpoint(tmp_path):  # noqa: PT012
        before = run(20)
        raise KeyboardInterrupt
    computed.clear()
    with pj.checkpoint(tmp_path):
        resumed = run(25)
    assert resumed[:22] == before
    assert len(computed) == 5


def test_a_checkpoint_never_answers_for_other_data_or_another_model(calls, tmp_path):
    def fitted(rows, factor):
        class Scaled(lines.Line):
            def outputs(self, time):
                return {
                    "y": jnp.asarray(np.full(500, factor))[time.astype(int)] * self.slope * time
                }

        problem = pj.Problem(
            Scaled(), rows, parameters={"slope": {}}, errors={"y": {"sd": 1, "cv": 0}}
        )
        return [pj.fit(problem, each=each).estimates["estimate"] for each in (None, "unit")]

    rows = lines.table(2)
    with pytest.raises(KeyboardInterrupt), pj.checkpoint(tmp_path):  # noqa: PT012
        first = fitted(rows, 1.0)
        raise KeyboardInterrupt
    with pj.checkpoint(tmp_path):
        halved, doubled = fitted(rows, 2.0), fitted(rows.assign(y=2 * rows["y"]), 1.0)
    for plain, half, double in zip(first, halved, doubled, strict=True):
        np.testing.assert_allclose([2 * half, double / 2], [plain, plain], rtol=1e-4)


@pytest.mark.parametrize("damage", [lambda b: b[:-30], lambda b: b[:300] + b"x" * 900 + b[1200:]])
def test_a_damaged_checkpoint_costs_only_time(calls, tmp_path, damage):
    problem = pj.load(lines.write(tmp_path, 12))
    stopped(calls, 20, tmp_path / "kept", lambda: pj.fit(problem))
    for path in (tmp_path / "kept").iterdir():
        path.write_bytes(damage(path.read_bytes()))
    with pj.checkpoint(tmp_path / "kept"):
        resumed = pj.fit(problem)
    assert resumed.estimates.equals(pj.fit(problem).estimates)


def test_a_full_disk_leaves_the_earlier_result_whole(tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    line = ["fit", lines.write(tmp_path, 12), "--each", "unit", "--out", str(tmp_path / "out")]
    assert CliRunner().invoke(app, line).exit_code == 0
    before = {path.name: path.read_bytes() for path in (tmp_path / "out").iterdir()}
    monkeypatch.setattr(os, "fsync", full)
    done = CliRunner().invoke(app, [*line, "--force", "--seed", "2"])
    assert (done.exit_code, "No space left" in done.output) == (2, True)
    assert {p.name: p.read_bytes() for p in (tmp_path / "out").rglob("*") if p.is_file()} == before


def test_resuming_a_finished_run_changes_nothing_and_another_run_is_refused(tmp_path):
    out = tmp_path / "out"
    line = ["fit", lines.write(tmp_path, 12), "--each", "unit", "--out", str(out), "--resume"]
    assert "no checkpoint" in CliRunner().invoke(app, line).output
    record = (out / folders.RECORD).read_bytes()
    again = CliRunner().invoke(app, line)
    assert (again.exit_code, "had finished" in again.output) == (0, True)
    assert CliRunner().invoke(app, [*line, "--seed", "5"]).exit_code == 2
    lines.write(tmp_path, 13)
    assert CliRunner().invoke(app, line).exit_code == 2
    assert (out / folders.RECORD).read_bytes() == record

    later = ["simulate", line[1], "--from", str(out), "--out", str(tmp_path / "later"), "--resume"]
    assert [CliRunner().invoke(app, later).exit_code for _ in range(2)] == [0, 0]
    assert CliRunner().invoke(app, [*line, "--force"]).exit_code == 0
    assert CliRunner().invoke(app, later).exit_code == 2


@pytest.mark.slow
def test_a_run_that_is_killed_again_and_again_ends_as_if_it_never_was(tmp_path):
    config, out = lines.write(tmp_path, 60), tmp_path / "out"
    eager = (
        "import signal, plantjax.cli, plantjax.runtime.checkpoint_folders as kept\n"
        "kept.EVERY = 0.1\n"
        "signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it\n"
        "plantjax.cli.main()"
    )
    line = [sys.executable, "-c", eager, "fit", config, "--method", "posterior"]
    line += ["--each", "unit", "--out", str(out), "--resume"]
    environment = os.environ | {"JAX_COMPILATION_CACHE_DIR": str(tmp_path / "cache")}

    def files():
        return len(list(out.glob(".plantjax-checkpoint/*.answers")))

    for blow in (signal.SIGKILL, signal.SIGINT, signal.SIGTERM):
        before, run = (
            files(),
            subprocess.Popen(line, env=environment, stderr=subprocess.PIPE, text=True),
        )
        while files() == before and run.poll() is None:
            time.sleep(0.02)
        run.send_signal(blow)
        said = run.communicate()[1]
        assert run.returncode == (-blow if blow == signal.SIGKILL else 130)
        assert ("--resume" in said, "Traceback" in said) == (blow != signal.SIGKILL, False)
    subprocess.run(line, env=environment, check=True, capture_output=True)
    whole, resumed = pj.fit(pj.load(config), "posterior", each="unit"), pj.load_result(out)
    assert resumed.estimates.equals(whole.estimates)
    assert resumed.samples.equals(whole.samples)
    assert not files()


@pytest.mark.slow
def test_too_many_particles_are_refused_with_a_number_that_fits(monkeypatch):
    problem = pj.load(examples()["soil_carbon"] / "config.toml")
    monkeypatch.setenv("PLANTJAX_MEMORY_GB", "0.01")
    with pytest.raises(
        pj.InputError, match="particles would fit, in place of 5,000,000"
    ) as refusal:
        pj.filter(problem, particles=5_000_000)
    fitting = int(str(refusal.value).split("About ")[1].split()[0].replace(",", ""))
    assert fitting > 50_000
    assert pj.filter(problem, particles=fitting).converged


def _sorted_middle(shared, job):
    return jnp.sort(job * shared)[len(shared) // 2]


def test_chunks_are_narrowed_to_fit(monkeypatch):
    shared, jobs = np.arange(10_001.0), np.arange(100.0)
    monkeypatch.setenv("PLANTJAX_MEMORY_GB", "0.001")
    np.testing.assert_array_equal(batched(_sorted_middle, shared, jobs, 64), 5_000 * jobs)
    monkeypatch.setenv("PLANTJAX_MEMORY_GB", "0.00001")
    with pytest.raises(pj.InputError, match="too large"):
        batched(_sorted_middle, shared, jobs, 64)


@pytest.mark.slow
def test_a_finished_run_is_not_resumed_after_a_plan_has_changed(tmp_path):
    folder = shutil.copytree(examples()["maize_water"], tmp_path / "maize")
    with (folder / "config.toml").open("a", encoding="utf-8") as config:
        config.write('\n[[scenarios]]\nname = "a"\n')
        config.write('[[scenarios]]\nname = "b"\nmanagement = "plan.csv"\n')
    (folder / "plan.csv").write_text("time,irrigation\n50,40\n")
    line = ["simulate", str(folder / "config.toml"), "--out", str(tmp_path / "out"), "--resume"]
    assert CliRunner().invoke(app, line).exit_code == 0
    assert "had finished" in CliRunner().invoke(app, line).output
    (folder / "plan.csv").write_text("time,irrigation\n50,60\n")
    assert CliRunner().invoke(app, line).exit_code == 2
