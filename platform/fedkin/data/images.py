"""Folders of images: `class/file`, `client/class/file`, and `[client/]images` beside `[client/]masks`."""

import io
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from fedkin.core.errors import InputError
from fedkin.data.dataset import Dataset, from_arrays
from fedkin.data.folders import visible_files

SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".nii", ".nii.gz")
DEFAULT_SIDE, LARGEST_KEPT = 64, 256
Size = tuple[int, int]


def _bytes_of(values: np.ndarray) -> np.ndarray:
    """Intensities of any range, stretched to 0..255."""
    values = np.nan_to_num(values.astype(np.float32), posinf=0, neginf=0)
    return (255 * (values - values.min()) / max(float(np.ptp(values)), 1e-12)).round().astype(np.uint8)


def open_image(source: Path | bytes, mask: bool = False) -> Image.Image:
    try:
        with Image.open(io.BytesIO(source) if isinstance(source, bytes) else source) as opened:
            image = ImageOps.exif_transpose(opened)
    except (OSError, ValueError, Image.DecompressionBombError) as error:
        raise InputError(f"Cannot read {source if isinstance(source, Path) else 'an image'}: {error}") from error
    if mask:
        if len(image.getbands()) > 1:  # each colour is a class
            colours = np.asarray(image.convert("RGB")).astype(np.int32)
            return Image.fromarray(colours[..., 0] << 16 | colours[..., 1] << 8 | colours[..., 2])
        return Image.fromarray(np.asarray(image).astype(np.int32))
    if image.mode[0] in "IF":
        return Image.fromarray(_bytes_of(np.asarray(image)))
    return image.convert("L" if image.mode in ("1", "L", "LA") else "RGB")


def _planes(path: Path, mask: bool = False) -> list[Image.Image]:
    """A picture, or a volume's slices along its third axis. Up to four modalities become channels."""
    if not path.name.lower().endswith((".nii", ".nii.gz")):
        return [open_image(path, mask)]
    try:
        import nibabel
    except ImportError as error:
        raise InputError("Reading NIfTI needs the `nifti` extra: pip install nibabel") from error
    try:
        volume = np.asanyarray(nibabel.load(path).dataobj)  # type: ignore[attr-defined]
    except Exception as error:
        raise InputError(f"Cannot read {path} as a NIfTI volume: {error}") from error
    if volume.ndim not in (3, 4) or (volume.ndim == 4 and volume.shape[3] > (1 if mask else 4)):
        raise InputError(f"{path} has shape {volume.shape}; a volume needs three axes and at most four modalities.")
    channels = np.moveaxis(volume.reshape(*volume.shape[:3], -1), (3, 2), (0, 1))
    if mask:
        return [Image.fromarray(plane.round().astype(np.int32)) for plane in channels[0]]
    mode = ("L", "LA", "RGB", "CMYK")[len(channels) - 1]
    return [Image.merge(mode, list(map(Image.fromarray, bands))) for bands in zip(*map(_bytes_of, channels))]


def to_array(image: Image.Image, size: Size, channels: int | None = None) -> np.ndarray:
    """[channels, height, width] of bytes."""
    if channels in (1, 3) and len(image.getbands()) != channels:
        image = image.convert("L" if channels == 1 else "RGB")
    return np.stack([np.asarray(band.resize(size[::-1], Image.Resampling.BILINEAR)) for band in image.split()])


def read_inputs(paths: Sequence[Path], shape: Sequence[int]) -> tuple[np.ndarray, list[str]]:
    """Images for a model with inputs of `shape`, and the file of each row."""
    rows = [(to_array(plane, (shape[1], shape[2]), shape[0]), str(path)) for path in paths for plane in _planes(path)]
    return np.stack([row for row, _ in rows]), [name for _, name in rows]


def _stem(path: Path) -> str:
    return path.name.removesuffix(".gz").rpartition(".")[0].removesuffix("_mask")


def read_folder(folder: Path, side: int | None) -> Dataset:
    paths = visible_files(folder, SUFFIXES)
    masks = {(p.parent.parent, _stem(p)): p for p in paths if p.parent.name.lower() == "masks"}
    segmented = bool(masks) and any(path.parent.name.lower() == "images" for path in paths)
    paths = [path for path in paths if not segmented or path.parent.name.lower() != "masks"]
    depth = len(paths[0].relative_to(folder).parts)
    for path in paths:
        if depth not in (2, 3) or len(path.relative_to(folder).parts) != depth:
            raise InputError(f"{path} does not fit: images go in class/file, or all in client/class/file.")
        if segmented and (path.parent.parent, _stem(path)) not in masks:
            raise InputError(f"{path} has no mask of the same name in the folder `masks` beside its own.")
    size = (side, side) if side else _common_size(paths)
    x, y, clients = [], [], []
    for path in paths:
        planes = _planes(path)
        x += [to_array(plane, size) for plane in planes]
        clients += [path.parent.parent.name] * len(planes)
        if segmented:
            drawn = _planes(masks[path.parent.parent, _stem(path)], mask=True)
            if (len(drawn), drawn[0].size) != (len(planes), planes[0].size):
                raise InputError(f"{path} and its mask differ in size.")
            y += [np.asarray(mask.resize(size[::-1], Image.Resampling.NEAREST)) for mask in drawn]
        else:
            y += [np.array(path.parent.name)] * len(planes)
    channels = max(map(len, x))
    if any(len(image) not in (1, channels) for image in x):
        raise InputError(f"The images in {folder} differ in their number of channels.")
    stacked = np.stack([np.broadcast_to(image, (channels, *size)) for image in x])
    return from_arrays(stacked, np.stack(y), clients if depth == 3 else None)


def _common_size(paths: Sequence[Path]) -> Size:
    first = _planes(paths[0])[0].size
    if max(first) <= LARGEST_KEPT and all(_planes(path)[0].size == first for path in paths):
        return first[1], first[0]
    return DEFAULT_SIDE, DEFAULT_SIDE
