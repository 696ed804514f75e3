"""The commands under `fedkin sites`. Their docstrings are their help."""

import signal
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Annotated

import typer

from fedkin_pipelines.cli import approval_commands

app = typer.Typer(
    help="Run studies on real sites, whose rows stay there.",
    no_args_is_help=True,
    rich_markup_mode=None,
)
app.add_typer(approval_commands.app)
Folder = Annotated[Path, typer.Argument(metavar="DIR")]


def _say(text: str) -> None:
    """Print a line. It may quote another party, so control characters become spaces."""
    printable = "".join(character if character.isprintable() else " " for character in text)
    print(printable, file=sys.stderr, flush=True)


@contextmanager
def _until_stopped() -> Iterator[None]:
    """End quietly on Ctrl-C and SIGTERM, which are the ordinary ways to end a server or a site."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(KeyboardInterrupt):
        yield


@app.command()
def init(
    folder: Folder,
    server: Annotated[
        str, typer.Option(metavar="NAME[:PORT]", help="As the sites reach it. The port is 8002.")
    ],
    site: Annotated[
        list[str], typer.Option(metavar="NAME", help="A site's name. Repeat it for each.")
    ],
) -> None:
    """Make keys, and a folder for the server, the analyst and each site."""
    from fedkin.storage import files
    from fedkin_pipelines.network import provision
    from fedkin_pipelines.site_agent import policy

    for kit in provision.init(folder, server, site):
        if kit.role == "site":
            files.write(kit.folder / policy.FILE, policy.template())
        print(kit.role, kit.folder, sep="\t")
    _say(
        "Each folder holds a private key. Hand it to its owner alone, and keep no copy of a site's."
    )


@app.command()
def serve(folder: Folder) -> None:
    """Run the server from its folder.
    It listens on one port, and only to holders of this consortium's keys.
    """
    from fedkin_pipelines.network import kits, launcher

    with _until_stopped():
        launcher.serve(kits.read(folder, "server"), _say)


@app.command()
def join(
    folder: Folder,
    data: Annotated[Path, typer.Option(metavar="FILE", help="This site's table.")],
    pool: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A copy of the public table data.pool.")
    ] = None,
) -> None:
    """Run a site from its folder: dial the server, and serve studies under policy.yaml."""
    from fedkin_pipelines.network import kits, launcher

    with _until_stopped():
        kit = kits.read(folder, "site")
        kits.require_flare()  # Bad input is refused before the slow imports below.
        from fedkin.sites.protocol import wire
        from fedkin_pipelines.site_agent.agent import SiteAgent

        agent = SiteAgent(kit, data, pool, _say)
        launcher.join(kit, agent.answer, wire.MOST_BYTES, _say)


@app.command()
def status(folder: Annotated[Path, typer.Argument(metavar="[DIR]")] = Path()) -> None:
    """Show which sites are connected.
    It looks for the analyst's folder in DIR, or else in this one and below.
    """
    from fedkin_pipelines.network import kits, transport

    kit = kits.read(_analysts_folder(folder), "admin")
    with closing(transport.FlareTransport(kit, 0, 0, _say)) as flare:
        connected = flare.connected()
    for name in kit.sites:
        print(name, "connected" if name in connected else "absent", sep="\t")


def _analysts_folder(folder: Path) -> Path:
    """Return the only analyst's folder up to two levels below `folder`, or else `folder` itself."""
    from fedkin_pipelines.network.kits import KIT

    candidates = list(folder.glob(f"admin/{KIT}")) or list(folder.glob(f"*/admin/{KIT}"))
    return candidates[0].parent if len(candidates) == 1 else folder
