import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fedkin import InputError
from fedkin.data.dataset import from_arrays
from fedkin.data.federating.federate import federate
from fedkin.data.federating.partitions import largest_remainder
from fedkin.data.settings import Data, Drift, Partition, Split
from helpers import plan, run


def population(partition, rows=600, classes=6, seed=0, **split):
    x = np.random.default_rng(0).integers(0, 255, (rows, 1, 4, 4), np.uint8)
    dataset = from_arrays(x, np.arange(rows) % classes)
    return federate(dataset, Data(), partition, Split(**{"public": 0} | split), seed).population


def held(found, client):
    return np.concatenate([shares[client] for shares in found.shares.values()])


def classes_of(found, client):
    return frozenset(found.labels[held(found, client)].tolist())


@given(
    st.sampled_from(["iid", "dirichlet", "pathological", "quantity", "groups"]),
    st.integers(3, 40),
    st.sampled_from([1e-9, 0.1, 100]),
    st.booleans(),
    st.integers(0, 9),
)
def test_every_row_is_used_once(kind, clients, alpha, balance, seed):
    found = population(Partition(kind, clients, alpha, balance), seed=seed, public=50, validation=0.1)
    assert sorted(np.concatenate([found.pool, *(shares.index for shares in found.shares.values())])) == list(range(600))
    assert found.names == list(map(str, range(clients)))
    assert min(shares.sizes.min() for shares in found.shares.values()) >= 1
    if kind in ("dirichlet", "quantity"):
        assert min(len(held(found, client)) for client in range(clients)) >= 10


def test_a_hard_partition_is_repaired_and_an_impossible_one_refused():
    found = population(Partition("dirichlet", 50, 0.01, min_size=4), rows=200, classes=2)
    assert {len(held(found, client)) for client in range(50)} == {4}
    with pytest.raises(InputError, match=r"partition\.min_size"):
        population(Partition("dirichlet", 50, 0.01, min_size=5), rows=200, classes=2)


def test_each_kind_has_its_shape():
    assert largest_remainder(np.array([0.45, 0.35, 0.2]), 3).tolist() == [1, 1, 1]
    assert {len(held(population(Partition("iid", 7)), client)) for client in range(7)} == {85, 86}
    assert {len(classes_of(population(Partition("pathological", 9)), client)) for client in range(9)} == {2}
    sizes = population(Partition("quantity", 10, 0.3)).shares["train"].sizes
    assert sizes.max() > 5 * sizes.min()
    planted = population(Partition("groups", 6))
    sets = [classes_of(planted, client) for client in range(6)]
    assert sets[:3] == sets[3:]
    assert sorted(label for own in sets[:3] for label in own) == list(range(6))


def test_balance_leaves_full_clients_out_of_later_classes():
    def largest(balance):
        partition = Partition("dirichlet", 6, 1e-9, balance, min_size=1)
        return max(len(held(population(partition, seed=seed), client)) for seed in range(3) for client in range(6))

    assert largest(True) == 100 < largest(False)


def test_rotation_groups():
    found = population(Partition("groups", 4, groups=4, by="rotation"), public=40)
    for client in range(4):
        rows = held(found, client)
        upright = found.inputs.stored[rows] / 127.5 - 1
        torch.testing.assert_close(found.inputs.take(rows), upright.rot90(client, (2, 3)))
    assert found.inputs.turns[found.pool].bincount().tolist() == [10] * 4


@pytest.mark.parametrize("kind", ["rotate", "relabel", "swap"])
def test_drift_changes_the_chosen_clients_from_its_round(kind):
    before = population(Partition("groups", 6, drift=Drift(kind, 3, 0.5)))
    after, chosen = before.at(3), before.change.clients.tolist()
    assert before.at(2) is before
    assert len(chosen) == 3
    for client in range(6):
        source = chosen[chosen.index(client) - 1] if kind == "swap" and client in chosen else client
        old, new = before.rows(source, "test"), after.rows(client, "test")
        turns, shift = ((client in chosen and kind == name) for name in ("rotate", "relabel"))
        assert torch.equal(after.inputs.take(new.index), before.inputs.take(old.index).rot90(int(turns), (2, 3)))
        assert torch.equal(new.labels, (old.labels + shift) % 6)
        assert after.groups[client] == before.groups[source]


def test_after_a_swap_fedprism_follows_the_clients_and_fedclust_does_not():
    drifting = {"kind": "groups", "clients": 12, "drift": {"kind": "swap", "at": 6}}
    results = run({"partition": drifting, "train.rounds": 9, "sweep.method": ["fedprism", "fedclust"]})
    prism, clust = (
        {r["round"]: r["ari"] for r in results.rounds(name).to_pylist()} for name in ("fedprism", "fedclust")
    )
    assert prism[5] == clust[5] == prism[9] == 1
    assert clust[9] < 0.6


def test_the_pool_is_the_same_for_all_methods_and_only_there_if_needed():
    alone, both = plan({"method": "fedavg"}), plan({"sweep.method": ["fedavg", "cosmos"]})
    assert [len(spec.setup.population.pool) for spec in alone.specs + both.specs] == [0, 359, 359]


def test_planted_groups_in_fashion_mnist_are_found(fashion):
    planted = {"data": {"source": fashion, "limit": 10_000}, "partition": {"kind": "groups", "clients": 12}}
    runs = [{"method": "fedavg"}, {"method": "fedprism"}, {"method": "cosmos", "model": ["mlp", "lenet"]}]
    fedavg, fedprism, cosmos = run(planted, {"train": {"rounds": 2, "eval_every": 0}, "sweep.runs": runs}).runs
    assert min(fedprism["ari"], cosmos["ari"]) > 0.9
    assert cosmos["bytes_up"] <= fedavg["bytes_up"] / 10
    assert cosmos["engine"] == "stacked"
