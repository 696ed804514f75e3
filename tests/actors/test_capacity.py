"""What fits where, offline."""

from pathlib import Path

import pytest
import yaml

import hub
from fedkin_actors.capacity import Capacity, NodeType, demand_for, plan_run, remark_on
from fedkin_actors.settings import Cluster
from helpers import ROOT, TINY, fedkin, plan

LAPTOP, TWO_GPUS = Capacity([NodeType("n", 2, 0)]), Capacity([NodeType("n", 16, 2)])
ONE_GPU = Capacity([NodeType("n", 16, 1)])


@pytest.mark.parametrize(
    ("settings", "capacity", "clients", "teachers", "expected"),
    [
        ({}, LAPTOP, 100, False, (2, 1, 0, 0)),
        ({}, Capacity([NodeType("n", 8, 0)]), 5, True, (5, 1, 0, 0)),
        ({"actors": "per-client"}, LAPTOP, 8, False, (8, 0.25, 0, 0)),
        ({}, TWO_GPUS, 8, False, (8, 1, 0.25, 0)),
        ({}, TWO_GPUS, 3, True, (3, 1, 0.5, 0.5)),
        ({}, TWO_GPUS, 100, False, (8, 1, 0.25, 0)),
        ({}, Capacity([NodeType("n", 2, 1)]), 100, False, (2, 1, 0.5, 0)),
        ({}, Capacity([NodeType("n", 8, 1)]), 100, True, (3, 1, 0.25, 0.25)),
        ({}, ONE_GPU, 4, True, (4, 1, 0.2, 0.2)),
        ({}, Capacity([NodeType("n", 4, 1)]), 4, True, (4, 1, 0.2, 0.2)),
        ({"actors": 2, "gpus_per_actor": 0.5}, ONE_GPU, 4, True, (2, 1, 0.3333, 0.3333)),
        ({"server_gpus": 0}, ONE_GPU, 4, True, (4, 1, 0.25, 0)),
        ({"gpus_per_actor": 0.4}, TWO_GPUS, 5, False, (4, 1, 0.4, 0)),
        ({"gpus_per_actor": 0}, TWO_GPUS, 100, False, (16, 1, 0, 0)),
    ],
)
def test_what_a_run_asks_for(settings, capacity, clients, teachers, expected):
    demand = demand_for(Cluster(**settings), capacity, clients, teachers, None)
    assert (demand.actors, demand.cpus, demand.gpus, demand.server_gpus) == expected
    assert capacity.copies(demand)


def test_teachers_share_a_whole_card_with_the_one_host():
    demand = demand_for(Cluster(gpus_per_actor=1), ONE_GPU, 20, True, None)
    assert (demand.actors, demand.gpus, demand.clients_in_server) == (1, 1, True)


def test_a_share_that_was_asked_for_is_lowered_only_with_a_word():
    settings = Cluster(actors=2, gpus_per_actor=0.5)
    assert "0.3333 GPU in place of 0.5" in remark_on(settings, ONE_GPU, demand_for(settings, ONE_GPU, 4, True, None))
    assert remark_on(settings, ONE_GPU, demand_for(settings, ONE_GPU, 4, False, None)) is None


def test_auto_keeps_a_small_run_on_cpus_and_a_pretrained_base_once_on_each_card():
    def gpus_of(settings, *config):
        demand, _ = plan_run(settings, TWO_GPUS, plan(TINY, *config).specs[0].setup, False)
        return demand.actors, demand.gpus

    assert gpus_of(Cluster()) == (4, 0)
    assert gpus_of(Cluster(gpus_per_actor=0.5)) == (4, 0.5)
    assert gpus_of(Cluster(), {"train.epochs": 100}) == (4, 0.5)
    assert gpus_of(Cluster(), {"model": hub.saved("vit")}) == (2, 1)


def test_fractions_are_counted_for_each_device():
    assert [TWO_GPUS.slots(1, share) for share in (0.4, 0.25, 0.3333, 0.6)] == [4, 8, 6, 2]
    assert not TWO_GPUS.copies(demand_for(Cluster(actors=5, gpus_per_actor=0.4), TWO_GPUS, 5, False, None))


def test_a_resumed_run_keeps_its_actors_on_a_smaller_cluster():
    assert demand_for(Cluster(), LAPTOP, 100, False, earlier_actors=4).actors == 4


def test_a_run_on_cpus_rents_no_gpu_node():
    fits = fedkin("cluster", "check", ROOT / "cluster.yaml", "partition.clients=170", "cluster.gpus_per_actor=0")
    assert "(8 × cpu)" in fits.out


def test_cluster_check():
    file = ROOT / "cluster.yaml"
    fits = fedkin(
        "cluster", "check", file, "partition.clients=10", "cluster.actors=per-client", "cluster.gpus_per_actor=0.25"
    )
    assert (fits.status, "is valid" in fits.out, "on 3 node(s) (3 × gpu)" in fits.out) == (0, True, True)
    never = fedkin(
        "cluster", "check", file, "partition.clients=9", "cluster.actors=per-client", "cluster.gpus_per_actor=0.4"
    )
    assert (never.status, "room for 8 such" in never.err) == (2, True)
    Path("cluster.yaml").write_text(file.read_text().replace("max_workers: 12", "max_worker: 12"))
    wrong = fedkin("cluster", "check")
    assert (wrong.status, "max_worker" in wrong.err) == (2, True)


def test_the_cloud_cluster_scales_from_zero_on_spot_instances():
    head, *workers = yaml.safe_load((ROOT / "cluster.yaml").read_text())["available_node_types"].values()
    assert head["resources"] == {"CPU": 0}
    assert [(w["min_workers"], w["node_config"]["InstanceMarketOptions"]["MarketType"]) for w in workers] == [
        (0, "spot")
    ] * 2
