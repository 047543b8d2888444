"""The commands and their options. Each is a thin layer over the function of the same name."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

import plantjax as pj
from plantjax import methods
from plantjax.cli.examples import CONFIG, copy_example, description, examples, first_command
from plantjax.cli.jobs import CommandJob, reporting_input_errors
from plantjax.cli.quoting import command_line


def _names(kind: methods.Kind) -> str:
    default, *others = methods.of_kind(kind)
    return ", ".join([f"{default} (default)", *others])


_FIT_HELP = (
    f"{_names('fit')}. With random parameters: {_names('population')}. "
    f"For trees: {_names('trees')}."
)
_FILTER_HELP = f"{_names('filter')}."

Config = Annotated[Path, Argument(help="A TOML file that names the model and the data.")]
Each = Annotated[
    str | None,
    Option(metavar="COLUMN", help="Give each unit, or each level of a column, its own parameters."),
]

Out = Annotated[
    Path | None,
    Option(metavar="DIR", help="Where to write the results. Default: a new folder in results/."),
]
Force = Annotated[bool, Option("--force", help="Replace an earlier result in --out.")]
Seed = Annotated[int | None, Option(metavar="N", help="Seed of the random numbers.")]
StartFrom = Annotated[
    Path | None, Option("--from", metavar="DIR", help="Start from the estimates of a saved fit.")
]
Resume = Annotated[bool, Option("--resume", help="Continue a run that was stopped.")]
Distributed = Annotated[
    bool, Option("--distributed", help="Share the work with the other tasks of a cluster job.")
]

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,  # rich would double the time that --help takes
    context_settings={"help_option_names": ["-h", "--help"]},
)


@reporting_input_errors()
def _compute(
    command: str,
    config: Path,
    out: Path | None,
    force: bool,
    resume: bool,
    distributed: bool,
    configs: Sequence[Path] = (),
    **options: Any,
) -> None:
    """Run the public function of this name. The `options` are its keywords."""
    from plantjax.cli.cluster import join, reporting_to_other_tasks

    if distributed:  # before any other import starts a JAX backend
        join()
    from plantjax.cli.demo import NEXT_STEP, fit_and_filter
    from plantjax.cli.running import run

    is_demo = command == "demo"
    function = fit_and_filter if is_demo else getattr(pj, command)
    if command == "filter":
        from plantjax.workflows.filter import filter_for_saving

        function = filter_for_saving
    job = CommandJob(
        command=command,
        function=function,
        config=config,
        options=options,
        out=out,
        force=force,
        resume=resume,
        configs=configs,
        closing_message=NEXT_STEP if is_demo else "",
    )
    with reporting_to_other_tasks():
        run(job)


def _show_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        typer.echo(f"plantjax {version('plantjax')}")
        raise typer.Exit


@app.callback()
def plantjax(
    version: Annotated[
        bool, Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Fit plant growth models to field data, and say how sure the fit is.

    Start with `plantjax demo`. An option overrides the same setting in a config.
    """


@app.command()
def demo(
    out: Out = None,
    force: Force = False,
    seed: Seed = None,
    start_from: StartFrom = None,
    resume: Resume = False,
    distributed: Distributed = False,
) -> None:
    """Fit and filter a real sugar beet season."""
    _compute("demo", examples()["beet"] / CONFIG, **locals())


@app.command()
@reporting_input_errors()
def init(
    example: Annotated[str | None, Argument(help="Leave it out to list the examples.")] = None,
    folder: Annotated[Path | None, Argument(help="Default: the example's name.")] = None,
) -> None:
    """Copy an example, with its data, to start from."""
    if example is None:
        width = max(map(len, examples()))
        for name, path in examples().items():
            typer.echo(f"{name:{width}}  {description(path)}")
        typer.echo("\nCopy one with: plantjax init EXAMPLE [DIR]")
        return
    folder = folder or Path(example)
    names = ", ".join(path.name for path in copy_example(example, folder))
    next_step = command_line(f"plantjax {first_command(example)}", folder / CONFIG)
    typer.echo(f"Copied {names} to {folder}\nNext: {next_step}")


@app.command()
def fit(
    config: Config,
    method: Annotated[str | None, Option(metavar="NAME", help=_FIT_HELP)] = None,
    starts: Annotated[int | None, Option(metavar="N", help="How many starting points.")] = None,
    profile: Annotated[
        bool | None, Option(help="Take the intervals from likelihood profiles.")
    ] = None,
    ess: Annotated[
        int | None, Option(metavar="N", help="Effective sample size. Default: 4000.")
    ] = None,
    tests: Annotated[
        bool | None, Option(help="Test each random parameter and treatment by likelihood ratio.")
    ] = None,
    bootstrap: Annotated[
        int | None, Option(metavar="N", help="Take the intervals from N simulated data sets.")
    ] = None,
    each: Each = None,
    out: Out = None,
    force: Force = False,
    seed: Seed = None,
    start_from: StartFrom = None,
    resume: Resume = False,
    distributed: Distributed = False,
) -> None:
    """Estimate the free parameters, with intervals."""
    _compute("fit", **locals())


@app.command()
def filter(
    config: Config,
    method: Annotated[str | None, Option(metavar="NAME", help=_FILTER_HELP)] = None,
    particles: Annotated[int | None, Option(metavar="N", help="How many particles.")] = None,
    joint: Annotated[
        bool | None, Option(help="Let a Kalman filter estimate the free parameters too.")
    ] = None,
    each: Each = None,
    out: Out = None,
    force: Force = False,
    seed: Seed = None,
    start_from: StartFrom = None,
    resume: Resume = False,
    distributed: Distributed = False,
) -> None:
    """Follow the hidden state through the season."""
    _compute("filter", **locals())


@app.command()
def forecast(
    config: Config,
    as_of: Annotated[
        str | None, Option(metavar="DATE", help="The last date, or time, that is known.")
    ] = None,
    until: Annotated[
        str | None, Option(metavar="DATE", help="The date, or time, to forecast to.")
    ] = None,
    draws: Annotated[
        int | None, Option(metavar="N", help="Draws of the parameters, for each unit.")
    ] = None,
    method: Annotated[
        str | None, Option(metavar="NAME", help="nested, or for a region ensemble.")
    ] = None,
    particles: Annotated[
        int | None, Option(metavar="N", help="How many particles, in an ensemble forecast.")
    ] = None,
    each: Each = None,
    out: Out = None,
    force: Force = False,
    seed: Seed = None,
    start_from: StartFrom = None,
    resume: Resume = False,
    distributed: Distributed = False,
) -> None:
    """Assimilate the season so far, and continue it under many weather scenarios."""
    _compute("forecast", **locals())


@app.command()
def compare(
    config: Config,
    datasets: Annotated[int | None, Option(metavar="N", help="How many to simulate.")] = None,
    out: Out = None,
    force: Force = False,
    seed: Seed = None,
    start_from: StartFrom = None,
    resume: Resume = False,
    distributed: Distributed = False,
) -> None:
    """Score filters and estimators on data simulated from known parameters."""
    _compute("compare", **locals())


@app.command()
def simulate(
    config: Config,
    runs: Annotated[
        int | None,
        Option(metavar="N", help="How many runs of each unit, or plants of a population."),
    ] = None,
    draws: Annotated[
        int | None, Option(metavar="N", help="How many draws for scenarios and totals.")
    ] = None,
    out: Out = None,
    force: Force = False,
    seed: Seed = None,
    start_from: StartFrom = None,
    resume: Resume = False,
    distributed: Distributed = False,
) -> None:
    """Draw trajectories and synthetic observations, and compare any scenarios."""
    _compute("simulate", **locals())


@app.command()
def sensitivity(
    config: Config,
    method: Annotated[
        str | None, Option(metavar="NAME", help="sobol or morris. Default: both.")
    ] = None,
    samples: Annotated[int | None, Option(metavar="N", help="Size of the Sobol design.")] = None,
    out: Out = None,
    force: Force = False,
    seed: Seed = None,
    start_from: StartFrom = None,
    resume: Resume = False,
    distributed: Distributed = False,
) -> None:
    """Show which parameters move which outputs, and when."""
    _compute("sensitivity", **locals())


@app.command()
def evaluate(
    configs: Annotated[list[Path], Argument(help="A config, or several to compare.")],
    by: Annotated[
        str | None, Option(metavar="COLUMN", help="Leave out each level of this covariate.")
    ] = None,
    folds: Annotated[int | None, Option(metavar="N", help="Use so many random folds.")] = None,
    seen: Annotated[
        str | None,
        Option(
            metavar="SHARES",
            help="Forecast each harvest after these shares of its season, as in 0,0.5,0.75.",
        ),
    ] = None,
    start_from: Annotated[
        list[Path] | None,
        Option("--from", metavar="DIR", help="Score this saved fit, or one for each config."),
    ] = None,
    out: Out = None,
    force: Force = False,
    seed: Seed = None,
    resume: Resume = False,
    distributed: Distributed = False,
) -> None:
    """Score predictions on units left out of the fit."""
    start_from = start_from or None
    _compute("evaluate", configs[0], **locals())


@app.command()
@reporting_input_errors()
def inspect(
    file: Annotated[Path, Argument(help="A config, a table, a weather file or an MTG.")],
    json: Annotated[bool, Option("--json", help="Print JSON instead.")] = False,
    plot: Annotated[
        Path | None, Option(metavar="FILE", help="Also draw it, in a new .png, .svg or .pdf file.")
    ] = None,
    force: Annotated[bool, Option("--force", help="Replace the file named by --plot.")] = False,
) -> None:
    """Show what is read from a file."""
    from plantjax.cli.terminal import show_description
    from plantjax.problem.record import encode

    inspection = pj.inspect(file)
    if plot:
        inspection.save_plot(plot, force)
    if json:
        typer.echo(encode(inspection.summary), nl=False)
    else:
        show_description(inspection.summary)
