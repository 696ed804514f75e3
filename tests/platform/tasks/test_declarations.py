"""What each registered task declares must agree with what it does."""

import subprocess
import sys
import warnings

import numpy as np
import pytest

from fedkin.tasks import TASKS
from fedkin.tasks.classification import Classification

FORMS = (
    "has_row_classes",
    "has_masks",
    "has_flags",
    "has_measurement",
    "has_times",
    "predicts_tokens",
)
TABLE_TASKS = [name for name, task in TASKS.items() if task.has_label_columns]


@pytest.mark.parametrize("name", TASKS)
def test_a_task_declares_one_form_of_labels_and_its_words(name):
    task = TASKS[name]
    assert sum(getattr(task, form) for form in FORMS) == 1
    assert task.has_classes == (task.has_row_classes or task.has_masks)
    assert task.question.format(classes=3, label="y", outcomes="a and b", by_time="").endswith(".")
    assert task.trivial_words
    assert task.plot


@pytest.mark.parametrize("name", TABLE_TASKS)
def test_declarations_hold_on_example_labels(name):
    task = TASKS[name](TASKS[name].fixed_labels or ("a", "b"))
    labels = task.example_labels(20)
    assert len(labels) == 20
    assert task.counts_labels == (task.counts(labels) is not None)


def test_a_row_without_any_probability_has_no_risk_and_gives_no_warning():
    task = Classification(("no", "yes"), positive=1)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        risks = task.of_outcome(np.array([[0.0, 0.0], [0.25, 0.75]]))
    assert np.isnan(risks[0]).all()
    assert risks[1] == pytest.approx([0.75, np.log(3)])


def test_tasks_and_the_data_settings_import_without_torch():
    code = "import sys, fedkin.tasks.scores, fedkin.data.settings; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
