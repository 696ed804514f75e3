"""The commands. Each imports what it needs, so that help is quick."""

import contextlib
import re
import sys
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from fedkin_pipelines.cli.schedule_commands import app as schedule_app
from fedkin_pipelines.cli.site_commands import app as sites_app

if TYPE_CHECKING:
    from fedkin.storage.stores import Place
    from fedkin_pipelines.planning.experiment import Experiment
    from fedkin_pipelines.results.folder import ResultsFolder

PLAIN: dict[str, Any] = {"no_args_is_help": True, "rich_markup_mode": None}
app = typer.Typer(
    help="Personalised federated learning on Ray: which method is best for each client, and at what cost?",
    add_completion=False,
    pretty_exceptions_enable=False,
    **PLAIN,
)
cluster_app = typer.Typer(help="Check a cluster file.", **PLAIN)
app.add_typer(cluster_app, name="cluster")
app.add_typer(schedule_app, name="schedule")
app.add_typer(sites_app, name="sites")

Arguments = Annotated[
    list[str] | None, typer.Argument(metavar="[CONFIG.yaml] [KEY=VALUE]...", show_default=False)
]
Out = Annotated[
    str | None,
    typer.Option(metavar="DIR", help="A folder or s3:// URI; results/<name> by default."),
]
Format = StrEnum("Format", "text markdown latex csv")
Decimal = Literal[".", ","]
Dates = Literal["day-first", "month-first"]


def _print_version(is_asked: bool) -> None:
    if is_asked:
        from importlib.metadata import version

        print(f"fedkin {version('fedkin')}")
        raise typer.Exit


@app.callback()
def _common_options(
    version: Annotated[
        bool,
        typer.Option(
            "--version", help="Print the version and exit.", callback=_print_version, is_eager=True
        ),
    ] = False,
) -> None:
    """Declare the options that stand before a command."""


def _note(text: str) -> None:
    print(f"Note: {text}", file=sys.stderr)


def _place(text: str) -> "Place":
    from fedkin.storage import stores

    return stores.place(text)


def _local(text: str) -> Path:
    from fedkin.storage import mirror

    return mirror.local(_place(text))


def _plan(arguments: list[str] | None) -> tuple[dict[str, Any], "Experiment"]:
    from fedkin_pipelines import backends
    from fedkin_pipelines.config import loading

    raw = loading.read(*loading.split_arguments(arguments or []))
    return raw, backends.plan(raw)


def _shown(results: "ResultsFolder", experiment: "Experiment") -> str:
    from fedkin_pipelines.report.tables import summary_tables
    from fedkin_pipelines.tracking.tracker import how_to_open

    text = summary_tables.render(results, "text")
    text += f"\n\nResults: {results.folder}\nReport:  {results.folder / 'report.html'}\n"
    tracking = experiment.config.tracking
    return text + (f"MLflow:  {how_to_open(tracking)}\n" if tracking.enabled else "")


@app.command()
def run(
    arguments: Arguments = None,
    out: Out = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Print the stages and what is cached.")
    ] = False,
    table: Annotated[bool, typer.Option(hidden=True)] = True,
) -> None:
    """Run an experiment, or finish what is missing of it. Without arguments: six methods on digits."""
    from fedkin_actors.fast_start import fork_server
    from fedkin_pipelines.cli import command_cache
    from fedkin_pipelines.tracking import store

    receipt = command_cache.CommandCache(arguments or [], out, table)
    if not dry_run and receipt.repeat():
        return
    if not dry_run and "torch" not in sys.modules:  # a wrong guess only costs time
        for helper, unless in ((store, "enabled"), (fork_server, "backend|address")):
            if not re.search(unless, str(arguments)):
                helper.start_early()
    try:
        from fedkin_pipelines import backends
        from fedkin_pipelines.config import loading
        from fedkin_pipelines.planning import input_files
        from fedkin_pipelines.running import command
        from fedkin_pipelines.tracking.tracker import files_of

        raw = loading.read(*loading.split_arguments(arguments or []))
        read, experiment = command_cache.stamps(input_files.paths_in(raw)), backends.plan(raw)
        if dry_run:
            print(
                command.dry_run(
                    experiment, _place(out) if out else command.default_out(experiment.config.name)
                )
            )
            return
        with contextlib.redirect_stdout(
            sys.stderr
        ):  # Ray prints its notices, and actors' output, to stdout
            results = command.execute(experiment, out)
    finally:
        fork_server.close_unused()
        store.close_unused()
    print(printed := _shown(results, experiment) if table else "", end="")
    tracked = files_of(experiment.config.tracking, results.summary)
    if (
        results.ok
        and isinstance(results.folder, Path)
        and tracked is not None
        and input_files.are_all_known(experiment)
    ):
        notes = [
            *experiment.notices,
            *(x for own in (*results.runs, results.summary) for x in own["notices"]),
        ]
        receipt.keep(
            read, [results.folder, *tracked], results.folder, list(dict.fromkeys(notes)), printed
        )
    raise typer.Exit(0 if results.ok else 1)


@app.command()
def data(arguments: Arguments = None) -> None:
    """Show what is understood of the data: each column's kind, and each client's rows. Nothing is trained."""
    from fedkin_pipelines import backends
    from fedkin_pipelines.config import loading
    from fedkin_pipelines.planning import spec_maker
    from fedkin_pipelines.report.tables import data_view

    raw = loading.read(*loading.split_arguments(arguments or []))
    for dataset, federated in spec_maker.federations(raw, backends.choose(raw)):
        print(data_view.render(dataset, federated), end="\n\n", flush=True)
        for notice in federated.notices:
            _note(notice)


@app.command()
def methods(
    name: Annotated[str | None, typer.Argument()] = None,
    task: Annotated[str | None, typer.Option(help="Only those that can serve this task.")] = None,
    family: Annotated[
        str | None, typer.Option(help="Only this family, such as shared, private or clusters.")
    ] = None,
) -> None:
    """List the methods, or show one method's options and paper."""
    from fedkin_pipelines.cli import reference

    print(reference.describe_method(name) if name else reference.list_methods(task, family))
    if not name:
        print("\nIn a sweep, `pick` blends the other methods for each client.", file=sys.stderr)


@app.command()
def config() -> None:
    """Print every config key with its default and its meaning."""
    from fedkin_pipelines.cli import reference

    print(reference.markdown())


@app.command()
def report(
    folders: Annotated[list[str], typer.Argument(metavar="DIR...")],
    format: Format = Format.text,
    by: Annotated[
        list[str] | None, typer.Option(help="One table, with this key's values across. Repeatable.")
    ] = None,
    figures: Annotated[
        str | None, typer.Option(help="A folder for the table, and figures as PDF and SVG.")
    ] = None,
) -> None:
    """Print the comparison of one folder or of several. One folder's report.html and verdict.json are rewritten."""
    from fedkin_pipelines.report import command

    print(
        command.report(
            list(map(_place, folders)),
            format.value,
            by or [],
            _place(figures) if figures else None,
            _note,
        )
    )


@app.command()
def export(
    folder: Annotated[str, typer.Argument(metavar="DIR")],
    to: Annotated[str, typer.Option(help="The folder to write.")],
    run: Annotated[str | None, typer.Option(help="A run's id, or its method's name.")] = None,
    client: Annotated[
        str | None, typer.Option(help="A client's name; all clients by default.")
    ] = None,
    onnx: Annotated[
        bool, typer.Option("--onnx", help="Also write model.onnx, which onnxruntime serves.")
    ] = False,
    mlflow: Annotated[
        bool, typer.Option("--mlflow", help="Also log each export as an MLflow model.")
    ] = False,
    tracking_uri: Annotated[str | None, typer.Option(help="With --mlflow: where to log.")] = None,
) -> None:
    """Write a client's predictor with its preprocessing, as safetensors and JSON."""
    from fedkin_pipelines import serving
    from fedkin_pipelines.results import exporting

    for name, target in exporting.export(_place(folder), run, client, _place(to), onnx).items():
        print(
            name,
            target,
            *([serving.log_model(_local(str(target)), tracking_uri)] if mlflow else []),
            sep="\t",
        )


@app.command()
def predict(
    folder: Annotated[str, typer.Argument(metavar="FOLDER")],
    source: Annotated[str, typer.Argument(metavar="INPUT")],
    to: Annotated[
        str | None,
        typer.Option(help="A .csv, .tsv, .parquet, .xlsx or .npz file; CSV on stdout by default."),
    ] = None,
    keep: Annotated[
        list[str] | None, typer.Option(help="An input column to copy to the output. Repeatable.")
    ] = None,
    decimal: Annotated[
        Decimal | None, typer.Option(help="As data.decimal, in place of training's.")
    ] = None,
    dates: Annotated[Dates | None, typer.Option(help="As data.dates, likewise.")] = None,
    encoding: Annotated[str | None, typer.Option(help="As data.encoding, likewise.")] = None,
    sheet: Annotated[str | None, typer.Option(help="As data.sheet, likewise.")] = None,
) -> None:
    """Apply an export to a table, to images or to an .npz file."""
    from fedkin_pipelines.results import predicting

    if not isinstance(
        file := None if to in (None, "-", "/dev/stdout") else _place(str(to)), Path | None
    ):
        raise typer.BadParameter(
            "predictions go to a file of this machine, or to stdout.", param_hint="--to"
        )
    spelling = {"decimal": decimal, "dates": dates, "encoding": encoding, "sheet": sheet}
    count = predicting.predict(_local(folder), _local(source), file, keep or (), **spelling)
    if file:
        print(
            f"{count:,} predictions are in {file}",
            file=sys.stdout if file.is_file() else sys.stderr,
        )


@app.command()
def submit(
    address: Annotated[
        str, typer.Option(help="The URL of Ray's dashboard, such as http://127.0.0.1:8265.")
    ],
    arguments: Arguments = None,
    out: Out = None,
    fresh: Annotated[
        bool, typer.Option("--fresh", help="Do not resume from what the head has kept.")
    ] = False,
) -> None:
    """Run an experiment as a Ray job, and bring its results back."""
    from fedkin_pipelines.deploy import submit as jobs
    from fedkin_pipelines.running import command

    raw, experiment = _plan(arguments)
    folder = _place(out) if out else command.default_out(experiment.config.name)
    with command.sigterm_interrupts():
        status, results = jobs.submit(
            raw,
            experiment,
            address,
            folder,
            fresh,
            lambda text: print(text, end="", file=sys.stderr),
        )
    if results:
        print(_shown(results, experiment), end="")
    raise typer.Exit(status)


@cluster_app.command()
def check(
    arguments: Annotated[
        list[str] | None, typer.Argument(metavar="[cluster.yaml] [CONFIG.yaml] [KEY=VALUE]...")
    ] = None,
) -> None:
    """Check a launcher's file, a Kubernetes manifest or a Dockerfile offline, and say whether an experiment fits."""
    from fedkin_pipelines.deploy import cluster_check

    file, rest = cluster_check.split_arguments(arguments or [])
    print(cluster_check.describe(file, _note))
    if rest:
        print(cluster_check.fit(file, _plan(rest)[1]))
