"""What every command that computes goes through: check the folder, compute, save, summarise."""

import hashlib
import json
import signal
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from itertools import count
from pathlib import Path
from typing import Any

import jax
import typer

import plantjax as pj
from plantjax.cli.jobs import CommandJob
from plantjax.cli.outputs import WRITTEN
from plantjax.cli.terminal import progress_bars, show_result
from plantjax.core.behaviour import confirming_once
from plantjax.problem.record import encode, read_record
from plantjax.results.atomic_writes import finish, locate
from plantjax.results.folders import RECORD, REPORT, check_destination, reporting_os_errors
from plantjax.runtime import checkpoint_folders
from plantjax.runtime.checkpoints import digest
from plantjax.runtime.code_hash import code_hash

NOT_CONVERGED, INTERRUPTED = 3, 130
RESULTS = Path("results")
CHECKPOINT = ".plantjax-checkpoint"


@confirming_once()
def run(job: CommandJob) -> None:
    """Run a job. In a cluster, only the first process writes and prints."""
    command, out, force, resume = job.command, job.out, job.force, job.resume
    given = {key: value for key, value in job.options.items() if value is not None}
    options, first = json.loads(encode(given)), jax.process_index() == 0
    checkpoints = out / CHECKPOINT if out else _default_checkpoint(command, job, options)
    with reporting_os_errors("read", job.config):
        request = _request(command, job, options)
    problems = cache(lambda: [pj.load(config) for config in job.configs or [job.config]])
    if resume and out and not force and (summary := _finished(out, request, problems)):
        if summary.get("model_digest") == _model_digest(problems()):
            if first:
                typer.echo(f"This run had finished; --force would replace {out}.", err=True)
                with reporting_os_errors("write to", out):
                    finish(out)
                checkpoint_folders.discard(checkpoints)
                _show_and_exit(summary, out / REPORT)
            return
        force = True
        if first:
            typer.echo(f"The model may have changed, so {out} is computed again.", err=True)

    check_destination(out or RESULTS / _free_name(job.config, command), WRITTEN[command], force)
    if resume and first and not checkpoint_folders.holds_progress(checkpoints):
        typer.echo("There is no checkpoint of this run, so it starts from the beginning.", err=True)
    checkpointing = checkpoint_folders.checkpoint(
        checkpoints, resume=resume, every=checkpoint_folders.EVERY
    )
    with _handling_interrupts(), checkpointing, progress_bars(first) as progress:
        progress("reading", 0, None)
        models = _model_digest(problems())
        with _expecting_bands(command, problems()[0]):
            result = job.function(job.configs or problems()[0], progress=progress, **job.options)
        if not first:
            return
        progress("writing the report", 0, None)
        result.summary |= {"options": options, "request": request, "model_digest": models}
        report = result.save(out or _claim_folder(job.config, command), force)
    _show_and_exit(result.summary, report)
    if job.closing_message:
        typer.echo(job.closing_message)


def _expecting_bands(command: str, problem: Any) -> AbstractContextManager[None]:
    """A command always saves the bands of its fit, which a call from Python may never read."""
    if command in ("fit", "demo") and isinstance(problem, pj.Problem) and not problem._region:
        from plantjax.estimation.bands import expecting_bands

        return expecting_bands(problem.inference)
    return nullcontext()


def _show_and_exit(summary: dict[str, Any], report: Path) -> None:
    show_result(summary, report)
    if not summary["converged"]:
        raise typer.Exit(NOT_CONVERGED)


@contextmanager
def _handling_interrupts() -> Iterator[None]:
    """Ctrl-C ends a run with advice, and so does the signal that a scheduler sends."""
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    except KeyboardInterrupt:
        typer.echo("Stopped. To continue, run the same command with --resume.", err=True)
        raise typer.Exit(INTERRUPTED) from None
    finally:
        signal.signal(signal.SIGTERM, previous or signal.SIG_DFL)


def _request(command: str, job: CommandJob, options: dict[str, Any]) -> str:
    """A digest of all that a result depends on, but for the model and the data."""
    starts = job.options.get("start_from") or []
    records = (locate(at, RECORD) for at in (starts if isinstance(starts, list) else [starts]))
    files = [job.config, *job.configs, *records]
    contents = [path.read_bytes() for path in files if path.is_file()]
    return hashlib.sha256(repr((command, options, code_hash(), contents)).encode()).hexdigest()


def _model_digest(problems: list[Any]) -> str:
    """A model of trees is all in its config, and so in the request."""
    return digest(
        [_inputs(own)[0].model_digest() for own in problems if isinstance(own, pj.Problem)]
    )


def _inputs(problem: Any) -> tuple[Any, dict[str, str]]:
    """A problem's specification, or a region's sample of one, and its files' checksums."""
    if region := getattr(problem, "_region", None):
        return region.sample, region.checksums
    return problem._spec, problem._spec.checksums


def _finished(out: Path, request: str, problems: Callable[[], list[Any]]) -> dict[str, Any] | None:
    """The summary of the folder's result, if this very job gave it from these very data."""
    if not locate(out, RECORD).is_file():
        return None
    saved = read_record(locate(out, RECORD))
    if saved.get("request") != request:
        return None
    records = saved["configs"].values() if "configs" in saved else [saved]
    for problem, record in zip(problems(), records, strict=True):
        spec, checksums = _inputs(problem)
        for name, checksum in checksums.items():
            if not name.endswith(".py") and record["checksums"].get(name) != checksum:
                return None
        # Plans and weather scenarios are read by the command, and not with the problem.
        for name in record["checksums"].keys() - checksums.keys():
            if spec.sources.table(name).checksum != record["checksums"][name]:
                return None
    return saved


def _default_checkpoint(command: str, job: CommandJob, options: dict[str, Any]) -> Path:
    """A name of the command line's own, since other runs share the folder."""
    line = repr((command, job.config.resolve(), job.configs, options))
    return RESULTS / f"{CHECKPOINT}-{hashlib.sha256(line.encode()).hexdigest()[:12]}"


def _free_name(config: Path, command: str) -> str:
    """The first of beet-fit, beet-fit-2, … that is not taken."""
    subject = config.resolve().parent.name if config.stem == "config" else config.stem
    names = (f"{subject}-{command}{f'-{turn}' if turn > 1 else ''}" for turn in count(1))
    taken = {path.name.lower() for path in RESULTS.glob("*")}
    return next(name for name in names if name.lower() not in taken)


def _claim_folder(config: Path, command: str) -> Path:
    """Create a folder of this run's own, even if others finish at the same moment."""
    with reporting_os_errors("write to", RESULTS):
        RESULTS.mkdir(exist_ok=True)
        while True:
            folder = RESULTS / _free_name(config, command)
            try:
                folder.mkdir()
            except FileExistsError:
                continue
            return folder
