"""The published data sets: where each one's files are, and which reader decodes them."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from fedkin.data.dataset import Dataset
from fedkin.data.sources import readers


@dataclass(frozen=True)
class Source:
    """How to fetch and read one published data set."""

    mirrors: tuple[str, ...]
    """Its addresses in the order of trying, with `{}` for a file's name."""
    files: tuple[str, ...]
    """The names of the files that are downloaded."""
    read: Callable[[readers.Bundle], Dataset]
    unpacked: tuple[str, ...]
    """Patterns, one of which matches in a folder that holds the files unpacked."""
    slow: bool = False
    """Whether decoding takes long enough for its result to be cached."""
    pickled: tuple[str, ...] = ()
    """Patterns of the publisher's pickled form, which is recognised but never read."""


IDX_FILES = (
    "train-images-idx3-ubyte.gz",
    "train-labels-idx1-ubyte.gz",
    "t10k-images-idx3-ubyte.gz",
    "t10k-labels-idx1-ubyte.gz",
)
GARMENTS = (
    "T-shirt/top",
    "Trouser",
    "Pullover",
    "Dress",
    "Coat",
    "Sandal",
    "Shirt",
    "Sneaker",
    "Bag",
    "Ankle boot",
)
TORONTO = "https://www.cs.toronto.edu/~kriz/{}"
MINDSPORE = "https://mindspore-website.obs.cn-north-4.myhuaweicloud.com/notebook/datasets/{}"
CINIC = "bitstreams/e8e186cc-2688-48f1-aa5a-3fda1a43f8b6"


def _mnist_like(*mirrors: str, names: tuple[str, ...] = ()) -> Source:
    read = partial(readers.idx, prefixes=("train", "t10k"), names=names)
    return Source(mirrors, IDX_FILES, read, unpacked=("train-images-*-ubyte",))


def _emnist(split: str) -> Source:
    prefixes = (f"emnist-{split}-train", f"emnist-{split}-test")
    return Source(
        mirrors=("https://biometrics.nist.gov/cs_links/EMNIST/{}",),
        files=("gzip.zip",),
        read=partial(readers.idx, prefixes=prefixes, transposed=True),
        unpacked=(f"emnist-{split}-train-*",),
    )


PUBLISHED = {
    "fashion-mnist": _mnist_like(
        "https://github.com/zalandoresearch/fashion-mnist/raw/master/data/fashion/{}",
        "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/{}",
        names=GARMENTS,
    ),
    "mnist": _mnist_like(
        "https://ossci-datasets.s3.amazonaws.com/mnist/{}",
        "https://storage.googleapis.com/cvdf-datasets/mnist/{}",
    ),
    "emnist": _emnist("balanced"),
    **{f"emnist-{split}": _emnist(split) for split in ("byclass", "bymerge", "letters", "digits")},
    "femnist": Source(
        mirrors=("https://s3.amazonaws.com/nist-srd/SD19/{}",),
        files=("by_class.zip", "by_write.zip"),
        read=readers.femnist,
        unpacked=("*.json", "data/*/*.json", "by_write"),
        slow=True,
    ),
    "cifar-10": Source(
        mirrors=(
            TORONTO,
            "https://storage.googleapis.com/s4tf-hosted-binaries/datasets/CIFAR10/{}",
        ),
        files=("cifar-10-binary.tar.gz",),
        read=partial(
            readers.cifar,
            train=r"data_batch_\d.bin",
            test="test_batch.bin",
            names="batches.meta.txt",
            label_bytes=1,
        ),
        unpacked=("test_batch.bin",),
        pickled=("cifar-10-python.tar.gz", "data_batch_1"),
    ),
    "cifar-100": Source(
        mirrors=(TORONTO, MINDSPORE),
        files=("cifar-100-binary.tar.gz",),
        read=partial(
            readers.cifar,
            train="train.bin",
            test="test.bin",
            names="fine_label_names.txt",
            label_bytes=2,
        ),
        unpacked=("train.bin",),
        pickled=("cifar-100-python*", "meta"),
    ),
    "cinic-10": Source(
        mirrors=(
            f"https://datashare.ed.ac.uk/{CINIC}/download",
            f"https://datashare.ed.ac.uk/server/api/core/{CINIC}/content",
        ),
        files=("CINIC-10.tar.gz",),
        read=readers.cinic,
        unpacked=("train",),
        slow=True,
    ),
    "svhn": Source(
        mirrors=("http://ufldl.stanford.edu/housenumbers/{}",),
        files=("train_32x32.mat", "test_32x32.mat"),
        read=readers.svhn,
        unpacked=(),
    ),
    "tiny-imagenet": Source(
        mirrors=("https://cs231n.stanford.edu/{}", "http://cs231n.stanford.edu/{}"),
        files=("tiny-imagenet-200.zip",),
        read=readers.tiny_imagenet,
        unpacked=("val",),
        slow=True,
    ),
}
