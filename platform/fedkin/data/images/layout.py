"""What the path of each image says: its class or mask, its client, and its part of the split."""

import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path, PurePath

from fedkin.core.errors import InputError
from fedkin.data.folders import PARTS, data_files, named_part, printable, without_parts
from fedkin.data.images.planes import SUFFIXES

PAIR = ("images", "masks")
ANNOTATIONS = (".csv", ".tsv", ".txt", ".json", ".jsonl", ".xml", ".xlsx", ".html")
"""What publishers put beside their images."""
Steps = tuple[str, ...]


@dataclass(frozen=True)
class ImageEntry:
    path: Path
    label: str | Path
    """A class, or the file of a mask."""
    client: str | None
    part: int | None


def _steps(folder: Path, root: Path) -> Steps:
    """Composed, as macOS stores accents apart from their letters."""
    relative = folder.relative_to(root)
    if printable(relative) != str(relative):
        raise InputError(f"The name of the folder {printable(folder)} is not UTF-8. Rename it.")
    return tuple(unicodedata.normalize("NFC", step) for step in relative.parts)


def _ends_in_parts(folders: Sequence[Steps]) -> bool:
    """As in `cat/train` or `cat_train`, and not as in the classes `car` and `train`, or `toy_train` and `eye_test`."""
    named = [named_part(steps[-1]) if steps else None for steps in folders]
    return all(named) and len({found[0] for found in named if found}) < len(
        {found for found in named if found}
    )


def _split(folders: Sequence[Steps]) -> tuple[list[Steps], Sequence[int | None]]:
    steps, parts = without_parts(
        [PurePath(*own[:-1] or own) for own in folders] if any(own[1:] for own in folders) else []
    )
    if parts is not None:
        return [
            (*above, own[-1]) if own[1:] else above for above, own in zip(steps, folders)
        ], parts.tolist()
    if _ends_in_parts(folders):
        steps, parts = without_parts([PurePath(*own[-1:]) for own in folders])
        if parts is not None:
            return [(*own[:-1], *rest) for rest, own in zip(steps, folders)], parts.tolist()
    levels = [{step.lower() for step in level} for level in zip(*folders)]
    lone = {
        place for place, names in enumerate(levels) if len(names) == 1 and names <= PARTS.keys()
    }
    return [tuple(s for place, s in enumerate(own) if place not in lone) for own in folders], [
        None
    ] * len(folders)


def _role(steps: Steps) -> tuple[str | None, Steps]:
    """`images`, `masks` or neither, and the other steps."""
    for place in reversed(range(len(steps))):
        if steps[place].lower() in PAIR:
            return steps[place].lower(), (*steps[:place], *steps[place + 1 :])
    return None, steps


def _stem(path: Path) -> str:
    return (
        unicodedata.normalize("NFC", path.name)
        .removesuffix(".gz")
        .rpartition(".")[0]
        .removesuffix("_mask")
    )


def files_in(root: Path) -> list[Path]:
    return data_files(root, SUFFIXES, "an image", ANNOTATIONS)


def entries(root: Path) -> list[ImageEntry]:
    paths = files_in(root)
    folders = list(dict.fromkeys(path.parent for path in paths))
    steps, parts = _split([_steps(folder, root) for folder in folders])
    segmented = set(PAIR) <= {_role(own)[0] for own in steps}
    roles = [_role(own) if segmented else (own[-1] if own else None, own[:-1]) for own in steps]
    places = dict(zip(folders, zip(roles, parts)))
    found, masks = [], dict[object, Path]()
    for path in paths:
        (role, above), part = places[path.parent]
        if role is None or len(above) > 1 or len(above) != len(roles[0][1]):
            raise InputError(
                f"{printable(path)} does not fit: images go in class/file or in images/ beside masks/, or all in"
                " such folders for each client. Folders named train, val and test are the split."
            )
        if above and above[0].lower() in PARTS:
            raise InputError(
                f"The folder {above[0]!r} of {printable(path)} is named as a part of the split, but the images are not"
                " all in train and test or val. Move them, or rename it if it is a client."
            )
        key = (above, part, _stem(path))
        if not segmented or role != "masks":
            found.append((key, ImageEntry(path, role, above[0] if above else None, part)))
        elif masks.setdefault(key, path) != path:
            raise InputError(
                printable(f"{masks[key]} and {path} are masks of the same image. Remove one.")
            )
    for key, entry in found:
        if segmented and key not in masks:
            raise InputError(
                f"{printable(entry.path)} has no mask of the same name in the folder `masks`."
            )
    return [
        ImageEntry(entry.path, masks.get(key, entry.label), entry.client, entry.part)
        for key, entry in found
    ]
