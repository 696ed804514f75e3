"""Built-in sources, read from small files in their publishers' formats that are served on loopback."""

import gzip
import hashlib
import http.server
import io
import json
import tarfile
import threading
import zipfile
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from scipy.io import savemat

from fedkin import InputError
from fedkin.data.loading import load
from fedkin.data.settings import Data
from fedkin.data.sources import CHECKSUMS, PUBLISHED, download

LABELS = np.array([1, 2, 1, 2, 1, 2], np.uint8)  # four to train on, two to test


def pixels(channels, side):
    """A bright top row and a brightness of its own, so that orientation and order show."""
    x = np.ones((6, channels, side, side), np.uint8) * np.arange(10, 70, 10, dtype=np.uint8)[:, None, None, None]
    x[:, 0, : side // 4] = 240
    return x


def idx(array):
    return gzip.compress(bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes() + array.tobytes())


def encoded(image, form="PNG"):
    file = io.BytesIO()
    Image.fromarray(image.transpose(1, 2, 0).squeeze()).save(file, form, quality=100, subsampling=0)
    return file.getvalue()


def packed(name, members):
    file = io.BytesIO()
    if name.endswith(".zip"):
        with zipfile.ZipFile(file, "w") as archive:
            for path, content in members.items():
                archive.writestr(path, content)
    else:
        with tarfile.open(fileobj=file, mode="w:gz") as archive:
            for path, content in members.items():
                member = tarfile.TarInfo(path)
                member.size = len(content)
                archive.addfile(member, io.BytesIO(content))
    return {name: file.getvalue()}


def idx_files(x, prefixes):
    parts = zip(prefixes, (slice(4), slice(4, 6)))
    return {
        f"{p}-{n}-ubyte.gz": idx(a[rows]) for p, rows in parts for n, a in (("images-idx3", x), ("labels-idx1", LABELS))
    }


def published(name):
    """The files to serve, and the images that they hold."""
    grey, colour = pixels(1, 28), pixels(3, 64 if name == "tiny-imagenet" else 32)
    archive = PUBLISHED[name].files[0]
    if name in ("mnist", "fashion-mnist"):
        return idx_files(grey[:, 0], ("train", "t10k")), grey
    if name.startswith("emnist"):
        split = name.partition("-")[2] or "balanced"
        prefixes = [f"gzip/emnist-{split}-{part}" for part in ("train", "test")]
        return packed(archive, idx_files(grey[:, 0].transpose(0, 2, 1), prefixes)), grey
    if name.startswith("cifar"):
        records = [bytes([7] * (name == "cifar-100") + [y]) + x.tobytes() for x, y in zip(colour, LABELS)]
        names = ("data_batch_1", "data_batch_2", "test_batch") if name == "cifar-10" else ("train", "train", "test")
        members = {"x/batches.meta.txt": b"a\nb\nc\n", "x/fine_label_names.txt": b"a\nb\nc\n"}
        for place, record in enumerate(records):
            members[f"x/{names[place // 2]}.bin"] = members.get(f"x/{names[place // 2]}.bin", b"") + record
        return packed(archive, members), colour
    if name == "svhn":
        files = {"train_32x32.mat": (io.BytesIO(), slice(4)), "test_32x32.mat": (io.BytesIO(), slice(4, 6))}
        for file, rows in files.values():
            savemat(file, {"X": colour[rows].transpose(2, 3, 1, 0), "y": np.where(LABELS == 1, 10, 2)[rows, None]})
        return {path: file.getvalue() for path, (file, _) in files.items()}, colour
    if name == "femnist":
        images = [(i, f"{0x30 + y:x}", encoded(x)) for i, (x, y) in enumerate(zip(grey, LABELS))]
        by_class = {f"by_class/{code}/hsf_0/hsf_0_{i:05}.png": png for i, code, png in images}
        by_write = {f"by_write/hsf_0/f000{i // 3}_14/d000{i // 3}_14/d_{i:05}.png": png for i, _, png in images}
        return packed("by_class.zip", by_class) | packed("by_write.zip", by_write), grey
    if name == "cinic-10":
        members = {
            f"{'test' if i > 3 else 'train'}/c{y}/{i}.png": encoded(x) for i, (x, y) in enumerate(zip(colour, LABELS))
        }
        return packed(archive, members | {"valid/c1/9.png": encoded(colour[0])}), colour
    paths = [f"val/images/val_{i}" if i > 3 else f"train/n{y}/images/n{y}_{i}" for i, y in enumerate(LABELS)]
    members = {f"tiny-imagenet-200/{path}.JPEG": encoded(x, "JPEG") for path, x in zip(paths, colour)}
    notes = b"val_4.JPEG\tn1\t0\t0\t9\t9\nval_5.JPEG\tn2\t0\t0\t9\t9\n"
    return packed(archive, members | {"tiny-imagenet-200/val/val_annotations.txt": notes}), colour


@pytest.fixture
def mirror(monkeypatch):
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            content = server.files[self.path[1:]]
            self.send_response(200)
            if server.announces:
                self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            self.wfile.write(content[: len(content) // 2] if server.cuts else content)

        def log_message(self, *_):
            pass

    def serve(files):
        server.files = files
        for key in [key for key in CHECKSUMS if key.partition("/")[2] in files]:
            monkeypatch.setitem(CHECKSUMS, key, f"md5:{hashlib.md5(files[key.partition('/')[2]]).hexdigest()}")

    monkeypatch.setattr(download, "WAITS", (0, 0))
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.url, server.cuts, server.announces = f"http://127.0.0.1:{server.server_port}", False, True
        server.serve = serve
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def assert_holds(dataset, expected, own_test):
    order = np.argsort(dataset.inputs[:, 0, -1, -1])
    np.testing.assert_allclose(dataset.inputs[order], expected, atol=3)  # JPEG is lossy
    assert (dataset.labels[order] + 1).tolist() == LABELS.tolist()
    assert dataset.own_test == own_test
    assert set(order[6 - own_test :]) == set(range(6 - own_test, 6))


@pytest.mark.parametrize("name", PUBLISHED)
def test_downloaded_cached_and_unpacked(name, mirror, monkeypatch):
    monkeypatch.delenv("FASHION_MNIST_DIR", raising=False)
    served, expected = published(name)
    mirror.serve(served)
    first = load(Data(name, mirror=mirror.url))
    assert_holds(first, expected, 0 if name == "femnist" else 2)
    mirror.files = {}
    assert load(Data(name, mirror=mirror.url)).digest == first.digest
    Path("here").mkdir()
    for file, content in served.items():
        if file.endswith(".zip"):
            zipfile.ZipFile(io.BytesIO(content)).extractall("here")
        elif file.endswith(".tar.gz"):
            with tarfile.open(fileobj=io.BytesIO(content)) as archive:
                archive.extractall("here", filter="data")
        else:
            Path("here", file.removesuffix(".gz")).write_bytes(
                gzip.decompress(content) if file.endswith(".gz") else content
            )
    assert load(Data(name, folder="here")).digest == first.digest


def test_femnist_from_leafs_json():
    x = pixels(1, 28).reshape(6, -1) / 255
    users = {f"f{i}": {"x": x[3 * i : 3 * i + 3].tolist(), "y": LABELS[3 * i : 3 * i + 3].tolist()} for i in (0, 1)}
    Path("all_data_0.json").write_text(json.dumps({"users": list(users), "num_samples": [3, 3], "user_data": users}))
    dataset = load(Data("femnist", folder="."))
    assert_holds(dataset, pixels(1, 28), 0)
    assert (dataset.client_names, dataset.clients.tolist()) == (["f0", "f1"], [0, 0, 0, 1, 1, 1])


@pytest.mark.parametrize("announces", [True, False])
def test_a_cut_download_is_never_used(mirror, announces):
    (served, expected), mirror.cuts, mirror.announces = published("cifar-10"), True, announces
    mirror.serve(served)
    with pytest.raises(InputError, match="cut off" if announces else "wrong checksum"):
        load(Data("cifar-10", mirror=mirror.url))
    assert not list(Path("cache").rglob("cifar-10-binary*"))
    mirror.cuts = False
    assert_holds(load(Data("cifar-10", mirror=mirror.url)), expected, 2)


def test_the_real_fashion_mnist(fashion):
    dataset = load(Data(fashion))
    assert (dataset.inputs.shape, dataset.own_test) == ((70_000, 1, 28, 28), 10_000)
    assert np.bincount(dataset.labels).tolist() == [7000] * 10
