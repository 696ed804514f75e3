"""A damaged entry is made again, and the oldest make room."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest

from fedkin import InputError
from fedkin.core.row_file import RowFile
from fedkin.data import prepared
from fedkin.data.dataset import Dataset
from fedkin.engine.kernels import native
from fedkin.storage import caches


def flip_last_byte(path):
    content = path.read_bytes()
    path.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))


@pytest.mark.parametrize("always_read", [0, caches.ALWAYS_READ_BYTES])
@pytest.mark.parametrize("damage", [Path.unlink, lambda path: os.truncate(path, 2), flip_last_byte])
def test_a_damaged_file_is_not_used(damage, always_read, monkeypatch):
    monkeypatch.setattr(caches, "ALWAYS_READ_BYTES", always_read)
    cache = caches.data()
    entry = cache.folder / "entry"
    entry.parent.mkdir()
    entry.write_bytes(b"content")
    os.utime(entry, (1, 1))
    cache.seal(entry)
    assert cache.read(entry) == b"content"
    damage(entry)
    assert cache.read(entry) is None


def test_the_least_recently_used_go_but_nothing_held_or_foreign():
    cache = caches.Cache(Path("cache"), most_bytes=50)
    names = ["held", "replaced", "used", "old", "young"]
    for age, name in enumerate(names):
        cache.write(cache.folder / name / "file", bytes(10))
        os.utime(cache._seal_of(cache.folder / name / "file"), (age, age))
    cache.hold(cache.folder / "held/file")
    cache.read(cache.folder / "used/file")
    (cache.folder / "replaced/file").write_text("the user's own")
    (cache.folder / "old/notes.txt").write_text("the user's own")

    cache.write(cache.folder / "new/file", bytes(20))
    left = {path.relative_to(cache.folder).as_posix() for path in cache.folder.glob("[!.]*/*")}
    assert left == {"held/file", "replaced/file", "used/file", "old/notes.txt", "young/file", "new/file"}


def test_the_cap_is_a_number(monkeypatch):
    monkeypatch.setenv("FEDKIN_CACHE_GB", "plenty")
    with pytest.raises(InputError, match="FEDKIN_CACHE_GB"):
        caches.data()


def test_prepared_rows_with_one_wrong_bit_are_made_again():
    rows = np.ones((8, 2), np.float32)

    def make(folder):
        np.save(folder / "rows.npy", rows)
        return Dataset(RowFile.of(folder / "rows.npy"), "features", np.arange(8) % 2, ["no", "yes"])

    entry = prepared.PreparedData(Path(), [])
    path = Path(entry.cached_or_prepared(make).inputs.path)
    assert entry.cached()
    times = path.stat().st_atime_ns, path.stat().st_mtime_ns
    flip_last_byte(path)
    os.utime(path, ns=times)
    assert entry.cached() is None
    assert (entry.cached_or_prepared(make).inputs.read(np.arange(8)) == rows).all()


@pytest.mark.skipif(not shutil.which("cc"), reason="there is no C compiler")
def test_a_kernel_that_has_lost_its_end_is_built_again(monkeypatch):
    monkeypatch.setenv("FEDKIN_KERNELS", "kernels")
    source = Path("seven.c")
    source.write_text("int run(void) { return 7; }")
    native._library("cc", source, [])
    (kept,) = Path("kernels").glob("*.so")
    size = kept.stat().st_size
    os.truncate(kept, size // 2)
    assert native._library("cc", source, []).run() == 7
    assert kept.stat().st_size == size
