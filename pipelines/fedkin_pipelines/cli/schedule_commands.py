"""The commands under `fedkin schedule`. Their docstrings are their help."""

import contextlib
import sys
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from fedkin_pipelines.cli.status import exit_status

if TYPE_CHECKING:
    from fedkin_pipelines.deploy.schedules import ScheduleStore

app = typer.Typer(
    help="Run experiments on cron expressions.", no_args_is_help=True, rich_markup_mode=None
)
StoreOption = Annotated[
    Path | None, typer.Option("--store", help="Where schedules are kept; or set FEDKIN_SCHEDULES.")
]
TIME_FORMAT = "%Y-%m-%d %H:%M %Z"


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
    register: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="Put each firing's predictors in MLflow's registry."),
    ] = None,
    keep_days: Annotated[
        int | None,
        typer.Option(
            min=1, max=100_000, help="Remove the runs of older firings; never by default."
        ),
    ] = None,
    store: StoreOption = None,
) -> None:
    """Add a schedule. Its config and data are read anew at each firing."""
    import tzlocal

    from fedkin.storage.stores import place
    from fedkin_pipelines import backends
    from fedkin_pipelines.cli import registering
    from fedkin_pipelines.config import loading
    from fedkin_pipelines.deploy import schedules

    schedule = schedules.CronSchedule(
        name=name,
        config=str(config.absolute()),
        cron=cron,
        timezone=timezone or tzlocal.get_localzone_name() or "UTC",
        out=str(place(out or Path("results") / name).absolute()),
        workdir=str(Path.cwd()),
        added=schedules.now().isoformat(),
        address=address,
        register=register,
        keep_days=keep_days,
    )
    if keep_days and not isinstance(place(schedule.out), Path):
        raise typer.BadParameter(
            "fedkin removes nothing from a store. Use its lifecycle rules.",
            param_hint="--keep-days",
        )
    first = schedule.after(schedules.now())
    # A bad config is refused now, not at the first firing.
    experiment = backends.plan(loading.read(config))
    if register is not None:
        registering.require_name(register)
        registering.require_registrable(experiment)
    schedules.ScheduleStore(store).add(schedule)
    print(f"{name} first fires at {first:{TIME_FORMAT}}, if `fedkin schedule serve` is running.")


@app.command("list")
def list_(store: StoreOption = None) -> None:
    """Show each schedule's next time and last result."""
    from fedkin.core.errors import InputError
    from fedkin_pipelines.deploy.schedules import ScheduleStore

    schedule_store = ScheduleStore(store)
    names = schedule_store.names()
    for name in names:
        try:
            print(name, *_columns(schedule_store, name), sep="\t")
        except InputError as error:
            print(name, error, sep="\t")
    if not names:
        print(f"There are no schedules in {schedule_store.folder}.", file=sys.stderr)


def _columns(store: "ScheduleStore", name: str) -> list[str]:
    from fedkin_pipelines.deploy.schedules import now

    schedule = store.get(name)
    due = store.due(name)
    upcoming = f"next {due:{TIME_FORMAT}}"
    if due < now():
        upcoming += " (overdue)"
    return [schedule.cron, schedule.timezone, upcoming, _last_result(store, name)]


def _last_result(store: "ScheduleStore", name: str) -> str:
    firing = store.last(name)
    if not firing:
        return "never fired"
    status = firing["status"]
    if status == "running" and not store.is_firing(name):
        status = "interrupted"
    return f"last {status}: {firing['out']}"


@app.command()
def remove(name: str, store: StoreOption = None) -> None:
    """Remove a schedule. Its results stay."""
    from fedkin_pipelines.deploy.schedules import ScheduleStore

    ScheduleStore(store).remove(name)


@app.command()
def serve(store: StoreOption = None) -> None:
    """Fire the schedules until stopped."""
    from fedkin_pipelines.deploy import schedules
    from fedkin_pipelines.running import command

    with contextlib.suppress(KeyboardInterrupt, SystemExit), command.sigterm_interrupts():
        schedules.serve(schedules.ScheduleStore(store), lambda text: print(text, file=sys.stderr))


@app.command(hidden=True)
def fire(context: typer.Context, name: str, store: StoreOption = None) -> None:
    """Be the process of one firing. It records its own end, since the service may be gone."""
    from fedkin_pipelines.deploy import schedules

    schedule_store = schedules.ScheduleStore(store)
    with schedule_store.lock(name):
        # This import takes seconds, for which the firing must already count as running.
        from fedkin_pipelines.cli.firing import fire as carry_out

        firing = schedule_store.last(name)
        assert firing
        run_command = partial(exit_status, context.find_root().command)
        status = carry_out(schedule_store.get(name), firing["out"], run_command)
        schedule_store.record(name, schedules.conclude(firing, status))
    raise typer.Exit(status)
