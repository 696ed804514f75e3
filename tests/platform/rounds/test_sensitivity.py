"""ε rests on one fact: changing one row, or one person, moves a step's clipped sum by at most two clips."""

import random

import numpy as np
import pytest
import torch
from torch import nn

import grammar
from fedkin import InputError, RunError
from fedkin.core.rows import Inputs, Rows
from fedkin.core.settings import Training
from fedkin.engine.dp_sgd.training import PrivateTraining
from fedkin.engine.requests import DpSgdSettings, Train
from fedkin.engine.workspace import Workspace
from fedkin.inspection.architecture import Architecture
from fedkin.tasks.classification import Classification
from fedkin_pipelines.running.feature_cache import FeatureCache
from grammar import Block, of
from helpers import plan, served

ROWS, LENGTH, CLIP = 24, 12, 0.01
TASK = Classification(("no", "yes"))


def lengths(ids):
    return (ids > 0).sum(1)


def by_length(module, ids):
    order = lengths(ids).argsort(stable=True)
    return module.words(ids[order])[order.argsort()]


READERS = {
    "whole rows": lambda m, ids: m.words(ids),
    "masked": lambda m, ids: m.words(ids) * (ids > 0)[..., None] / lengths(ids).clamp(min=1)[:, None, None],
    "cut to the longest": lambda m, ids: m.words(ids[:, : int(lengths(ids).max())]),
    "cut by a tensor": lambda m, ids: m.words(ids)[:, : lengths(ids).max()],
    "columns in use": lambda m, ids: m.words(ids[:, (ids > 0).any(0)]),
    "masked by the longest": lambda m, ids: m.words(ids) * (torch.arange(LENGTH) < lengths(ids).max())[:, None],
    "over all tokens": lambda m, ids: m.words(ids) * ((ids > 0).sum() / len(ids) / 3),
    "a rare token": lambda m, ids: m.words(ids) * (1 - 2 * (ids == 29).any().float()),
    "sorted by length": by_length,
    "in large batches": lambda m, ids: m.words(ids) - (m.words(ids).amax(0) if len(ids) > 16 else 0),
}


def generated(seed, reader):
    """Return a factory: a way to read ragged rows, and then random layers, some of which have awkward habits."""

    def factory(shape, classes):
        front = [Block(READERS[reader], words=nn.Embedding(30, 8)), of(lambda x: x.tanh().mean(1))]
        if seed is None:
            return nn.Sequential(*front, nn.Linear(8, classes))
        return nn.Sequential(*front, grammar.compose(seed, torch.randn(4, 8), classes)[0])

    return factory


def neighbours():
    """Return short rows, and the same with one row that is long and has a rare token."""
    ids = torch.zeros(ROWS, LENGTH, dtype=torch.int64)
    ids[:, :3] = torch.randint(1, 20, (ROWS, 3), generator=torch.Generator().manual_seed(0))
    other = ids.clone()
    other[-1] = 29
    return ids, other


def moved_clips(model, first, second, people=None):
    """Return by how many clips the sum differs between two sets of rows, and the engine's notices."""
    notices = []
    space = Workspace({"net": model}, None, TASK, Training(batch=ROWS, lr=1))
    training = PrivateTraining(space, notices.append)
    rows = Rows(np.arange(ROWS), torch.zeros(ROWS, dtype=torch.int64))
    ends = []
    for x in (first, second):
        space.inputs = Inputs(x, "features" if x.is_floating_point() else "tokens")
        request = Train(model.initial, rows, ("test",), range(1), private=DpSgdSettings(CLIP, 0), people=people)
        ends.append(training.train(request).weights)
    count = ROWS if people is None else len(set(people))
    return (ends[0] - ends[1]).norm() * count / CLIP, notices


@pytest.mark.parametrize("reader", READERS)
def test_one_ragged_row_moves_the_sum_by_at_most_two_clips(reader):
    short, with_long = neighbours()
    tried = 0
    for seed in (None, *random.Random(reader).sample(range(10_000), 4)):
        model = Architecture("net", generated(seed, reader), short[:8], 2, 0)
        if model.batch_norm or model.written[True] or model.changes[True]:  # planning refuses these
            continue
        clips, notices = moved_clips(model, short, with_long)
        assert clips <= 2.01, seed
        if seed is None:
            assert (not notices) == (reader in ("whole rows", "masked", "in large batches"))
        tried += 1
    assert tried > 1


def linear(shape, classes):
    return nn.Linear(shape[0], classes)


def test_all_rows_of_one_person_move_the_sum_by_at_most_two_clips():
    x = torch.ones(ROWS, 3)
    people = np.arange(ROWS) % 3
    other = torch.where(torch.from_numpy(people == 0)[:, None], -x, x)
    model = Architecture("net", linear, x[:8], 2, 0)
    assert 1 < moved_clips(model, x, other, people)[0] <= 2.01
    assert moved_clips(model, x, other)[0] > 8


def visits(first_person=1.0, clients=None):
    person = np.arange(240) // 8
    x = np.where(person[:, None] == 0, first_person, 1.0) * np.ones((240, 2))
    arrays = {"x": x, "y": person % 2, "person": person, "client": 0 * person if clients is None else clients}
    arrays["part"] = np.where(person < 24, "train", "test")
    split = {"by": "person", "column": "part", "validation": 0}
    return {"data.source": arrays, "split": split, "model": "linear", "method": "fedavg"}


def test_split_by_makes_the_person_the_unit():
    settings = {"privacy": {"noise": 0, "clip": CLIP}, "train": {"rounds": 1, "batch": 500, "lr": 1}}
    first, second = (served(visits(value), settings).state for value in (5.0, -5.0))
    assert 1 < (first - second).norm() * 24 / CLIP <= 2.01


def test_a_person_at_two_clients_is_refused():
    with pytest.raises(InputError, match="cannot protect each person: 24 of them"):
        plan(visits(clients=np.arange(240) % 2), {"privacy.epsilon": 3})


def note_outlier(module, x):
    if x.max() > 9:
        module.seen += 1
    return x


def bounded_embedding():
    """Only the entry that the outlier looks up is over the bound."""
    words = nn.Embedding.from_pretrained(torch.linspace(0, 1, 33).view(11, 3) * 2, freeze=False, max_norm=2)
    return Block(lambda module, x: module.words(x.long()).sum(1), words=words)


@pytest.mark.parametrize(
    "first_layer",
    [
        lambda: Block(note_outlier, seen=torch.zeros(())),
        lambda: Block(note_outlier, seen=0),
        bounded_embedding,
    ],
    ids=["a buffer", "an attribute", "max_norm"],
)
def test_a_pass_that_keeps_something_of_a_rare_row_is_an_error(first_layer):
    x = torch.ones(ROWS, 3)
    with_outlier = x.clone()
    with_outlier[-1] = 10
    model = Architecture("net", lambda *_: nn.Sequential(first_layer(), nn.Linear(3, 2)), x[:8], 2, 0)
    with pytest.raises(RunError, match="keeps rows without noise"):
        moved_clips(model, x, with_outlier)


class FrozenTrimming(nn.Module):
    def __init__(self, shape, classes):
        super().__init__()
        self.words = nn.Embedding(30, 512).requires_grad_(False)
        self.mixer = nn.Linear(512, 512).requires_grad_(False)
        self.head = nn.Linear(512, classes)

    def forward(self, ids):
        return self.head(self.mixer(self.words(ids[:, : lengths(ids).max()])).mean(1))


def test_a_frozen_front_sees_private_rows_one_at_a_time():
    features = []
    for ids in neighbours():
        arrays = {"x": ids.numpy(), "y": np.arange(ROWS) % 2, "client": np.zeros(ROWS, int)}
        settings = {"data": {"source": arrays, "tokens": LENGTH}, "model": FrozenTrimming, "method": "fedavg"}
        setup = FeatureCache(print).ready(plan(settings, {"privacy.noise": 1}).specs[0].setup)
        features.append(setup.population.recalled["FrozenTrimming"].features)
    assert features[0][:-1].equal(features[1][:-1])
