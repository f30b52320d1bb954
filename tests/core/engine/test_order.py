"""Sample order and the division of work, with no processes."""

import itertools
from collections import Counter

import pytest
import torch

from rankwise.core.engine.loader import slots_of
from rankwise.core.engine.order import Order
from rankwise.core.ranks import resources, world
from rankwise.segmentation.sampling.cases import deal


def cases_of_pass(order, number):
    steps = range(number * order.steps_per_pass, (number + 1) * order.steps_per_pass)
    return [order.case(step, slot) for step in steps for slot in range(order.global_batch_size)]


def test_every_slot_has_one_rank_and_loads_differ_by_at_most_one():
    for ranks, batch in itertools.product(range(1, 10), range(1, 12)):
        slots = [slots_of(rank, ranks, batch) for rank in range(ranks)]
        assert sorted(itertools.chain(*slots)) == list(range(batch))
        assert max(map(len, slots)) - min(map(len, slots)) <= 1


def test_a_pass_visits_every_case_whatever_the_remainder_and_the_shards():
    for cases, batch, shards in itertools.product(range(1, 14), range(1, 7), range(1, 5)):
        if shards <= min(batch, cases):
            order = Order(cases, batch, seed=3, shards=shards)
            assert order.steps_per_pass == -(-cases // batch)
            assert all(set(cases_of_pass(order, number)) == set(range(cases)) for number in range(2))
            assert sorted(itertools.chain(*order.shard_cases)) == list(range(cases))
            for rank in range(shards):
                assert all(order.case(1, slot) in order.shard_cases[rank] for slot in slots_of(rank, shards, batch))


def test_passes_and_seeds_give_other_orders():
    orders = [cases_of_pass(Order(20, 4, seed), number) for seed in (0, 1) for number in (0, 1)]
    assert len(set(map(tuple, orders))) == 4


def test_several_patches_a_case():
    assert Counter(cases_of_pass(Order(24, 4, 0, patches_per_case=4), 0)) == dict.fromkeys(range(24), 4)


def test_cases_are_dealt_by_size():
    assert deal([9, 1, 1, 5, 4], 2) == [[0, 1], [3, 4, 2]]
    assert deal([0, 0], 3) == [[0], [1], []]


@pytest.mark.parametrize(
    ("cores", "device", "asked", "expected"),
    [
        (2, "cpu", "auto", (2, 0)),
        (16, "cpu", "auto", (14, 2)),
        (8, "cuda", "auto", (1, 7)),
        (1, "cuda", "auto", (1, 1)),
        (8, "cuda", 2, (6, 2)),
    ],
)
def test_threads_and_workers(monkeypatch, cores, device, asked, expected):
    monkeypatch.delenv("OMP_NUM_THREADS")
    assert resources.divide_cores(cores, torch.device(device), asked) == expected


@pytest.mark.parametrize(
    "files", [{"cpu.max": "600000 100000"}, {"cpu.cfs_quota_us": "300000", "cpu.cfs_period_us": "50000"}]
)
def test_a_cgroups_quota_is_divided_among_the_ranks_on_its_cores(tmp_path, monkeypatch, files):
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(resources, "_cgroup_folders", lambda controller: [tmp_path / "unlimited", tmp_path])
    monkeypatch.setattr(resources, "affinity", lambda: list(range(64)))
    monkeypatch.setattr(world, "gather", lambda mine: [mine, mine, ("elsewhere", [0])])
    assert resources.share() == resources.Share(cores=3, ranks_on_host=2)


@pytest.mark.parametrize(("native", "expected"), [(True, "bf16"), (False, "fp32")])
def test_auto_precision_is_never_emulated(monkeypatch, native, expected):
    monkeypatch.setattr(resources, "has_native_bf16", lambda device: native)
    assert resources.choose_precision("auto", torch.device("cpu")) == expected
