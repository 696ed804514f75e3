"""One file as its planes: a picture, the pages of a TIFF or GIF, or the slices of a volume."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageOps, ImageSequence

from fedkin.core.errors import InputError
from fedkin.data.folders import printable
from fedkin.storage import memory

VOLUMES = (".nii", ".nii.gz")
SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", ".gif", ".tif", ".tiff", ".webp", *VOLUMES)
GREY = ("1", "L", "LA")
NEARLY_WHITE = 232
Size = tuple[int, int]


@dataclass(frozen=True)
class Header:
    sizes: list[Size]
    """Each plane's height and width."""
    channels: int
    lossy: bool = False


@contextmanager
def _reading(source: Path | bytes) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # decoders raise all kinds
        name = source if isinstance(source, Path) else "an image"
        raise InputError(printable(f"Cannot read {name}: {error}")) from error


def _is_volume(path: Path) -> bool:
    return path.name.lower().endswith(VOLUMES)


def _volume(path: Path, modalities: int) -> Any:
    """Its values, not yet read."""
    try:
        import nibabel
    except ImportError as error:
        raise InputError("Reading NIfTI needs the `nifti` extra: pip install nibabel") from error
    volume = nibabel.load(path).dataobj  # type: ignore[attr-defined]
    if volume.ndim not in (3, 4) or (volume.ndim == 4 and volume.shape[3] > modalities):
        raise InputError(
            f"{printable(path)} has shape {volume.shape}; a volume needs three axes and at most four modalities,"
            " and a mask one."
        )
    return volume


def _channels(path: Path, modalities: int) -> np.ndarray:
    """[modalities, slices, height, width]"""
    volume = np.asanyarray(_volume(path, modalities))
    return np.moveaxis(volume.reshape(*volume.shape[:3], -1), (3, 2), (0, 1))


def _pages(file: Image.Image) -> Iterator[Image.Image]:
    """Without the previews that cameras and scanners add."""
    for place, page in enumerate([file] if file.format == "MPO" else ImageSequence.Iterator(file)):
        if not place or not getattr(page, "tag_v2", {}).get(ExifTags.Base.NewSubfileType, 0) & 1:
            yield page


def _upright_size(page: Image.Image) -> Size:
    turned = page.format != "TIFF" and page.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
    return page.size if turned else (page.height, page.width)  # Pillow gives a TIFF's size upright


def _is_lossy(file: Image.Image, path: Path) -> bool:
    if file.format == "WEBP":
        return b"VP8L" not in path.read_bytes()
    return file.format in ("JPEG", "MPO") or "jpeg" in str(file.info.get("compression"))


def header(path: Path) -> Header:
    """What a file declares. One that is too large to be decoded is refused."""
    with _reading(path):
        if _is_volume(path):
            height, width, slices, channels = (*map(int, _volume(path, 4).shape), 1)[:4]
            found = Header([(height, width)] * slices, channels)
        else:
            with Image.open(path) as file:
                pages = [
                    (_upright_size(page), page.mode in GREY or page.mode[0] in "IF")
                    for page in _pages(file)
                ]
                sizes, grey = zip(*pages)
                found = Header(list(sizes), 1 if all(grey) else 3, _is_lossy(file, path))
    values = found.channels * sum(height * width for height, width in found.sizes)
    memory.require(4 * values, f"Decoding {printable(path)}", "Save it smaller, or in pieces.")
    return found


def _bytes_of(values: np.ndarray) -> np.ndarray:
    """Intensities of any range, stretched to 0..255."""
    values = np.nan_to_num(values.astype(np.float32), posinf=0, neginf=0)
    return (
        (255 * (values - values.min()) / max(float(np.ptp(values)), 1e-12)).round().astype(np.uint8)
    )


def _laid_on(ground: str, image: Image.Image) -> Image.Image:
    return Image.alpha_composite(Image.new("RGBA", image.size, ground), image.convert("RGBA"))


def _as_seen(image: Image.Image) -> Image.Image:
    """What is transparent lies on white, or on black if nothing would show on white."""
    if image.mode[0] in "IF":
        return Image.fromarray(_bytes_of(np.asarray(image)))
    mode = "L" if image.mode in GREY else "RGB"
    if not image.has_transparency_data:
        return image.convert(mode)
    seen = _laid_on("white", image)
    if np.asarray(seen).min() >= NEARLY_WHITE and np.asarray(image.convert("RGBA"))[..., 3].any():
        seen = _laid_on("black", image)
    return seen.convert(mode)


def open_image(content: bytes) -> Image.Image:
    with _reading(content), Image.open(io.BytesIO(content)) as file:
        return _as_seen(ImageOps.exif_transpose(file))


def stored_planes(path: Path) -> list[Image.Image]:
    """Upright, with their values as they are stored."""
    with _reading(path):
        if _is_volume(path):
            return [
                Image.fromarray(plane.round().astype(np.int32)) for plane in _channels(path, 1)[0]
            ]
        with Image.open(path) as file:
            return [ImageOps.exif_transpose(page) for page in _pages(file)]


def seen_planes(path: Path) -> list[Image.Image]:
    """In bytes. Up to four modalities become channels, and the planes of a file share one range."""
    with _reading(path):
        if _is_volume(path):
            channels = _channels(path, 4)
            mode = ("L", "LA", "RGB", "CMYK")[len(channels) - 1]
            return [
                Image.merge(mode, list(map(Image.fromarray, bands)))
                for bands in zip(*map(_bytes_of, channels))
            ]
        pages = stored_planes(path)
        if all(page.mode[0] in "IF" and page.size == pages[0].size for page in pages):
            return list(map(Image.fromarray, _bytes_of(np.stack(list(map(np.asarray, pages))))))
        return list(map(_as_seen, pages))


def to_array(image: Image.Image, size: Size, channels: int | None = None) -> np.ndarray:
    """[channels, height, width] of bytes."""
    if channels in (1, 3) and image.mode in ("L", "RGB"):
        image = image.convert("L" if channels == 1 else "RGB")
    return np.stack(
        [np.asarray(band.resize(size[::-1], Image.Resampling.BILINEAR)) for band in image.split()]
    )
