"""Splits of whole blocks, and the blocks of a site whose people come and go."""

import itertools

import numpy as np
import pytest

from fedkin.core.settings import Training
from fedkin.data.federating import blocks
from fedkin.data.settings import Split
from fedkin.data.tabular import disagreements, moments
from fedkin.engine.batch_order import epoch_lengths
from fedkin.sites.local.site_blocks import FixedBlocks
from fedkin.tasks.classification import Classification


def site_rows(labels):
    sides = np.zeros(len(labels), np.int8)
    return blocks.SiteRows("north", labels, blocks.of_each_person(blocks.draw(sides, "north"), len(labels)), sides)


def test_no_two_parts_of_any_two_splits_differ_by_fewer_than_five():
    rows = site_rows(np.arange(103) % 2)
    settings = [Split(test=test, validation=0.15, stratify=x) for test in (0, 0.01, 0.25, 0.251) for x in (False, True)]
    settings += [Split(folds=5, fold=fold, validation=0) for fold in range(5)]
    splits = [blocks.split(rows, Classification, split, seed) for split in settings for seed in range(3)]
    assert all(sorted(np.concatenate(list(parts.values()))) == list(range(103)) for parts in splits)
    sets = {frozenset(part.tolist()) for parts in splits for part in parts.values()}
    assert min(len(one ^ other) for one, other in itertools.combinations(sets, 2)) >= 5
    assert sorted(np.concatenate([parts["test"] for parts in splits[-15::3]])) == list(range(103))


def test_close_shares_give_unrelated_splits():
    rows = site_rows(np.zeros(400, int))
    one, other = (blocks.split(rows, Classification, Split(test=test), 0)["test"] for test in (0.25, 0.251))
    assert len(np.intersect1d(one, other)) < 60


def test_stratified_blocks_give_each_fold_its_share_of_a_rare_outcome():
    labels = (np.arange(400) % 40 == 0).astype(int)
    for seed, fold in itertools.product(range(5), range(5)):
        test = blocks.split(site_rows(labels), Classification, Split(folds=5, fold=fold, stratify=True), seed)["test"]
        assert 1 <= labels[test].sum() <= 3


def smallest_set_told_apart(served, people):
    """The fewest people, up to three, of whom sums and differences of the served blocks can speak."""
    indicators = np.array([[person in block for person in people] for block in served], float)
    _, sizes, rows = np.linalg.svd(indicators)
    unseen = rows[(sizes > 1e-9).sum() :]
    for count in (1, 2, 3):
        chosen = np.array(list(itertools.combinations(range(len(people)), count)))
        if (np.linalg.matrix_rank(unseen.T[chosen], tol=1e-8) < count).any():
            return count
    return None


@pytest.mark.parametrize("seed", range(6))
def test_no_combination_of_studies_tells_a_few_people_apart(seed):
    """Each study lacks other people, or has a split of its own."""
    random = np.random.default_rng(seed)
    people = [f"p{number}" for number in range(45)]
    fixed = FixedBlocks(None)
    served = set()
    for study in range(6):
        missing = random.choice([0.02, 0.1, 0.3])
        sides = {x: int(study == 3 and random.random() < 0.3) for x in people if random.random() > missing}
        fixed.extend(sides, "north")
        usable = fixed.usable(sides)
        used = list(itertools.chain(*usable))
        assert len(used) == len(set(used)) and all(len({sides[x] for x in block}) == 1 for block in usable)
        served |= set(map(frozenset, usable))
    assert min(map(len, served)) >= 5
    assert smallest_set_told_apart(served, people) is None
    assert smallest_set_told_apart([*served, min(served, key=sorted) - {min(min(served, key=sorted))}], people) == 1


def test_a_second_label_with_gaps_loses_few_rows_and_the_first_loses_none():
    everyone = dict.fromkeys(map(str, range(500)), 0)
    labelled = {person: 0 for person in everyone if int(person) % 10}
    fixed = FixedBlocks(None)
    for sides, least in ((everyone, 500), (labelled, 430), (everyone, 500)):
        fixed.extend(sides, "north")
        assert sum(map(len, fixed.usable(sides))) >= least


def test_a_rare_input_is_hidden_in_training_only():
    features = np.zeros((30, 4), np.float32)
    features[:2, 0] = 1  # a rare category
    features[3:, 1] = 1  # a flag that only three lack
    features[:10, 2] = 1  # ten rows of two people
    features[10:15, 3] = 1
    features[29] = 7  # a test row
    expected = features.copy()
    expected[:29, :3] = [0, 1, 0]
    blocks.hide_rare_values(features, np.arange(29), np.r_[[0] * 5, [1] * 5, 2:21])
    assert (features == expected).all()


def test_rounded_moments_scale_well_and_hide_one_value():
    values = np.random.default_rng(0).normal(220, 40, 100)
    mean, deviation = moments.scale_of(moments.rounded(values))
    assert abs(mean - values.mean()) < 5 and abs(deviation - values.std()) < 5
    assert moments.rounded(np.append(values, 201.5)) == moments.rounded(np.append(values, 230.25))


def test_a_shared_last_batch_keeps_every_row_and_has_several():
    for batch, rows in itertools.product((5, 10, 32), range(20, 100)):
        train = Training(batch=batch, short_batch="shared")
        lengths = epoch_lengths(rows, train, batch_norm=False)
        assert sum(lengths) == rows and min(lengths) >= min(5, (batch + 1) // 2)
        assert train.step_weights(rows) == pytest.approx([length / min(batch, rows) for length in lengths])


@pytest.mark.parametrize(
    ("own", "others", "expected"),
    [
        ((5.7, 1), [(220, 40)], -1),
        ((5.7, 1), [(5.7, 1), (220, 40), (220, 40)], -1),
        ((98.6, 1), [(37, 0.5)], 1),
        ((48, 8), [(59, 8), (55, 9)], 0),
        ((0, 1), [(0.3, 1)], 0),
    ],
)
def test_other_units_are_told_from_another_case_mix(own, others, expected):
    random = np.random.default_rng(0)
    rest = np.concatenate([random.normal(*scale, 100) for scale in others])
    assert disagreements.compare_with_others(random.normal(*own, 100), rest.mean(), rest.std()) == expected


def test_other_codes_are_told_from_another_prevalence():
    assert disagreements.compare_with_others(np.r_[[1.0] * 30, [2.0] * 70], 0.7, 0.46) == 1
    assert disagreements.compare_with_others(np.r_[[0.0] * 95, [1.0] * 5], 0.95, 0.22) == 0
