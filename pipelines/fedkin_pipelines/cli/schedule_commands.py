"""`fedkin schedule`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from fedkin_pipelines.cli.status import exit_status

app = typer.Typer(
    help="Run experiments on cron expressions.", no_args_is_help=True, rich_markup_mode=None
)
Folder = Annotated[
    Path | None, typer.Option("--store", help="Where schedules are kept; or set FEDKIN_SCHEDULES.")
]
TIME = "%Y-%m-%d %H:%M %Z"


@app.command()
def add(
    name: str,
    config: Path,
    cron: Annotated[
        str, typer.Option(help='Minute, hour, day, month and weekday, such as "0 2 * * *".')
    ],
    timezone: Annotated[
        str | None, typer.Option("--timezone", "--tz", help="This machine's by default.")
    ] = None,
    address: Annotated[
        str | None, typer.Option(help="A Ray head's host:port, or its dashboard's URL.")
    ] = None,
    out: Annotated[
        str | None, typer.Option(help="Each firing gets a folder here; results/NAME by default.")
    ] = None,
    store: Folder = None,
) -> None:
    """Add a schedule. Its config and data are read anew at each firing."""
    import tzlocal

    from fedkin.storage.stores import place
    from fedkin_pipelines import backends
    from fedkin_pipelines.config import loading
    from fedkin_pipelines.deploy import schedules

    zone, folder = (
        timezone or tzlocal.get_localzone_name() or "UTC",
        place(out or Path("results") / name).absolute(),
    )
    paths = (str(folder), str(Path.cwd()))
    schedule = schedules.CronSchedule(
        name, str(config.absolute()), cron, zone, *paths, schedules.now().isoformat(), address
    )
    first = schedule.after(schedules.now())
    backends.plan(loading.read(config))
    schedules.ScheduleStore(store).add(schedule)
    print(f"{name} first fires at {first:{TIME}}, if `fedkin schedule serve` is running.")


@app.command("list")
def list_(store: Folder = None) -> None:
    """Show each schedule's next time and last result."""
    from fedkin.core.errors import InputError
    from fedkin_pipelines.deploy import schedules

    kept = schedules.ScheduleStore(store)
    for name in kept.names():
        try:
            schedule, last, due = kept.get(name), kept.last(name), kept.due(name)
        except InputError as error:
            print(name, error, sep="\t")
            continue
        status = last and (
            "interrupted"
            if last["status"] == "running" and not kept.is_firing(name)
            else last["status"]
        )
        upcoming = f"next {due:{TIME}}" + " (overdue)" * (due < schedules.now())
        print(
            name,
            schedule.cron,
            schedule.timezone,
            upcoming,
            f"last {status}: {last['out']}" if last else "never fired",
            sep="\t",
        )
    if not kept.names():
        print(f"There are no schedules in {kept.folder}.", file=sys.stderr)


@app.command()
def remove(name: str, store: Folder = None) -> None:
    """Remove a schedule. Its results stay."""
    from fedkin_pipelines.deploy import schedules

    schedules.ScheduleStore(store).remove(name)


@app.command()
def serve(store: Folder = None) -> None:
    """Fire the schedules until stopped."""
    import contextlib

    from fedkin_pipelines.deploy import schedules
    from fedkin_pipelines.running import command

    with contextlib.suppress(KeyboardInterrupt, SystemExit), command.sigterm_interrupts():
        schedules.serve(schedules.ScheduleStore(store), lambda text: print(text, file=sys.stderr))


@app.command(hidden=True)
def fire(context: typer.Context, name: str, store: Folder = None) -> None:
    """The process of one firing. It records its own end, since the service may be gone by then."""
    from fedkin_pipelines.deploy import schedules

    kept = schedules.ScheduleStore(store)
    with kept.lock(name):
        firing = kept.last(name)
        assert firing
        status = exit_status(context.find_root().command, kept.get(name).command(firing["out"]))
        kept.record(name, schedules.conclude(firing, status))
    raise typer.Exit(status)
