"""The list in the server's folder of the certificates that it no longer accepts."""

from pathlib import Path

from fedkin.storage import files, formats

FILE = "refused.json"

Refusals = dict[str, int | None]
"""For a party's name in FLARE, the lowest serial number that is accepted, or None if none is."""


def write(folder: Path, refusals: Refusals) -> None:
    """Write the list into the server's folder."""
    files.write_versioned(folder / FILE, formats.KIT, {"refused": refusals})


def read(folder: Path) -> Refusals:
    """Return the list in the server's folder. Without the file, nobody is refused.

    Raises:
        InputError: If the file is damaged.
    """
    path = folder / FILE
    if not path.exists():
        return {}
    return checked(files.read_versioned(path, formats.KIT, "refused")["refused"], path)


def checked(content: object, path: Path) -> Refusals:
    """Return what a file holds as its list, or raise `InputError` if that has another form."""
    if isinstance(content, dict) and all(isinstance(low, int | None) for low in content.values()):
        return content
    raise files.Unreadable(f"{path} is damaged, or is not fedkin's.")


def refuses(refusals: Refusals, name: str, serial_number: int) -> bool:
    """Return whether the list refuses the certificate with this name and number."""
    lowest = refusals.get(name, 0)
    return lowest is None or serial_number < lowest
