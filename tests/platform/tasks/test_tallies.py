"""Clients that are marked together get what each would alone."""

import numpy as np
import pytest

from fedkin.tasks import scores
from fedkin.tasks.classification import Classification
from fedkin.tasks.regression import Regression

TASKS = [Classification(tuple("abc")), Classification(tuple("ab"), positive=1), Regression(("y",))]


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("final", [False, True])
def test_marks_do_not_depend_on_who_else_is_marked(task, final, monkeypatch):
    monkeypatch.setattr(scores, "WAITING_BYTES", 500)
    rng, marker, given = np.random.default_rng(0), scores.BatchScorer(task, final), {}
    for client, sizes in enumerate([(7, 5), (0, 3), (1, 0), (40, 9), (3, 3), (0, 0)]):
        parts = dict(zip(("test", "validation", "transfer"), (*sizes, 4)))
        held = {part: rng.dirichlet([1] * task.classes, size).astype(np.float32) for part, size in parts.items()}
        labels = {
            x: rng.integers(task.classes, size=n) if task.has_classes else rng.random(n) for x, n in parts.items()
        }
        given[client] = scores.ClientPredictions(held, labels, client)
        marker.add(client, given[client])
    assert list(marker.marks()) == list(given)
    for client, marks in marker.marks().items():
        held, labels, _ = given[client]
        own = task.tuned(held["validation"], labels["validation"]) if final else task
        for part in held:
            expected = own.mark(held[part], labels[part], own.measures if final and part != "transfer" else own.brief)
            for found, wanted in zip(getattr(marks, part)[1:], expected[1:]):
                assert list(found) == list(wanted)
                assert all(found[name] == pytest.approx(wanted[name], 1e-12, nan_ok=True) for name in wanted)
            assert getattr(marks, part).rows == expected.rows
        assert marks.by_class.tolist() == own.by_class(held["test"], labels["test"]).tolist()
        assert (marks.cluster, marks.threshold) == (client, own.threshold)
