"""The drop-in datasets, against MONAI's `CacheDataset`."""

import errno
import fcntl
import json
import os
import shutil
import stat
import threading
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
import torch
from monai import transforms as T
from monai.data import CacheDataset, DataLoader, MetaTensor, decollate_batch
from torch.utils.data import DistributedSampler

import harness
from parts import Tally
from rankwise import PartitionedCacheDataset, SharedCacheDataset, UserError
from rankwise.core.ranks import world
from rankwise_tools.data import phantoms

KEYS = ["image", "label"]


def cases_in(folder):
    names = sorted(path.name for path in Path(folder, "imagesTr").iterdir())
    return [{"name": n, "image": f"{folder}/imagesTr/{n}", "label": f"{folder}/labelsTr/{n}"} for n in names]


@pytest.fixture
def cases(tmp_path):
    for index in range(5):
        for folder, array in zip(("imagesTr", "labelsTr"), phantoms.organ(index, (12, 14, 10)), strict=True):
            phantoms.save(tmp_path / "data" / folder / f"{index}.nii.gz", array, np.diag([-1.0, 1.2, 2.0, 1.0]))
    return cases_in(tmp_path / "data")


def spleen(random=True):
    steps = [T.LoadImaged(KEYS), T.EnsureChannelFirstd(KEYS), T.Orientationd(KEYS, "RAS", labels=None)]
    steps += [T.Spacingd(KEYS, (1.5, 1.5, 1.5), mode=("bilinear", "nearest"))]
    steps += [T.ScaleIntensityRanged("image", 120, 250, 0, 1, clip=True), T.CropForegroundd(KEYS, "label")]
    steps += [T.EnsureTyped(KEYS)]
    crop = T.RandCropByPosNegLabeld(KEYS, "label", (3, 3, 3), num_samples=2, image_key="image")
    return T.Compose([*steps, crop, T.RandShiftIntensityd("image", 0.1, prob=1)] if random else steps)


CHAINS = {
    "spleen": spleen,
    "nothing random": lambda: spleen(random=False),
    "brats": lambda: T.Compose(
        [
            T.LoadImaged(KEYS, image_only=False),
            T.ConvertToMultiChannelBasedOnBratsClassesd("label"),
            T.EnsureChannelFirstd("image"),
            T.NormalizeIntensityd("image", nonzero=True, channel_wise=True),
            T.FgBgToIndicesd("label"),
            T.RandSpatialCropd(KEYS, 8),
            T.RandFlipd(KEYS, 0.5),
        ]
    ),
    "nested": lambda: T.Compose([spleen(random=False), T.RandFlipd(KEYS, 0.5)]),
    "lazy": lambda: T.Compose(spleen().transforms, lazy=True),
    "plain callable": lambda: T.Compose([T.LoadImaged(KEYS), dict, T.RandGaussianNoised("image", 1)]),
    "lambda": lambda: T.Compose([T.LoadImaged(KEYS), T.Lambdad("label", lambda x: x > 1)]),
    "numpy in place": lambda: T.Compose([T.LoadImaged(KEYS), T.ToNumpyd(KEYS), add_in_place]),
    "types": lambda: T.Compose([T.LoadImaged(KEYS), T.CastToTyped(KEYS, (torch.bfloat16, torch.bool))]),
    "no metadata": lambda: T.Compose([T.LoadImaged(KEYS), T.EnsureTyped(KEYS, track_meta=False)]),
    "several samples": lambda: T.Compose([*spleen(False).transforms, T.SplitDimd("image", dim=1, list_output=True)]),
    "choice": lambda: T.Compose([T.LoadImaged(KEYS), T.OneOf([T.Flipd(KEYS, 0), T.Flipd(KEYS, 1)])]),
    "padded": lambda: T.Compose(
        [
            T.LoadImaged(KEYS, ensure_channel_first=True),
            T.ResizeWithPadOrCropd(KEYS, (8, 16, 8)),
            T.Resized(KEYS, (6, 6, 6)),
            T.Zoomd(KEYS, 1.2),
            T.Rotated(KEYS, (0.1, 0, 0)),
            T.DivisiblePadd(KEYS, 4),
        ]
    ),
}


def add_in_place(item):
    item["image"] += 1
    return item


def assert_same(ours, theirs):
    assert type(ours) is type(theirs)
    if isinstance(ours, MetaTensor):
        assert_same([ours.meta, ours.applied_operations], [theirs.meta, theirs.applied_operations])
    if isinstance(ours, torch.Tensor):
        assert ours.dtype == theirs.dtype and torch.equal(ours, theirs)
    elif isinstance(ours, np.ndarray):
        assert ours.dtype == theirs.dtype and ours.flags.writeable
        np.testing.assert_array_equal(ours, theirs)
    elif isinstance(ours, dict):
        assert ours.keys() == theirs.keys()
        for key in ours.keys() - {"id"}:
            assert_same(ours[key], theirs[key])
    elif isinstance(ours, list | tuple):
        for pair in zip(ours, theirs, strict=True):
            assert_same(*pair)
    else:
        np.testing.assert_equal(ours, theirs)


def entries(cache):
    return sorted(cache.rglob("*.case"))


def counted(cases, folder, kind=SharedCacheDataset, seconds=0.0):
    return kind(cases, [Tally(str(folder / "tally"), seconds), T.LoadImaged(KEYS)], folder / "cache")


def tally(folder):
    return sorted((folder / "tally").read_text().split())


@pytest.mark.filterwarnings("error:.*(fingerprint|not cached)")
@pytest.mark.parametrize("chain", CHAINS)
def test_items_are_those_of_cache_dataset(chain, cases, tmp_path):
    def two_passes(kind, **arguments):
        dataset = kind(cases[:2], CHAINS[chain]().set_random_state(7), **arguments)
        return [dataset[index] for index in (0, 1, 0, -1)]

    expected = two_passes(CacheDataset, progress=False)
    for _ in ("cold", "warm"):
        assert_same(two_passes(SharedCacheDataset, cache_dir=tmp_path / "cache"), expected)
        assert len(entries(tmp_path / "cache")) == 2


def test_items_that_are_not_dictionaries(cases, tmp_path):
    paths = [Path(case["image"]) for case in cases]
    assert_same(SharedCacheDataset(paths, T.LoadImage(), tmp_path)[1], T.LoadImage()(paths[1]))
    arrays = [np.full((1, 2, 2), value, np.float32) for value in (1, 2)]
    assert [item.sum() for item in SharedCacheDataset(arrays, T.ShiftIntensity(1), tmp_path)] == [8, 12]
    assert list(SharedCacheDataset([3, 4], None, tmp_path)) == [3, 4]
    assert SharedCacheDataset(arrays, T.OneOf([T.ShiftIntensity(1)]), tmp_path)[0].sum() == 8


def test_arguments_of_cache_dataset_are_accepted(cases, tmp_path):
    assert len(SharedCacheDataset(cases, spleen(), tmp_path, cache_rate=0.5, num_workers=4)[1:4]) == 3
    with pytest.raises(UserError, match="cache_folder"):
        PartitionedCacheDataset(cases, spleen(), cache_folder=tmp_path)


@pytest.mark.parametrize("context", [None, "fork", "spawn"])
def test_invertd_restores_the_grid_of_items_from_another_process(context, cases, tmp_path):
    chain = spleen(random=False)
    invert = T.Invertd("label", chain, orig_keys="image")
    expected = [invert(item)["label"] for item in CacheDataset(cases, chain, progress=False)]
    dataset = SharedCacheDataset(cases, spleen(random=False), tmp_path / "cache")
    dataset[0]  # a dataset with an open mapping must still reach a worker
    loader = DataLoader(dataset, num_workers=int(bool(context)), multiprocessing_context=context)
    for batch, theirs, case in zip(loader, expected, cases, strict=True):
        ours = invert(decollate_batch(batch)[0])["label"]
        assert ours.shape[1:] == (12, 14, 10) and torch.equal(ours, theirs)
        np.testing.assert_allclose(ours.affine, nib.load(case["image"]).affine, atol=1e-5)
    assert len(entries(tmp_path / "cache")) == 5


def flip_a_byte(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize("while_open", [False, True])
@pytest.mark.parametrize(
    "damage",
    [flip_a_byte, lambda p: os.truncate(p, 5000), lambda p: os.truncate(p, 0), os.remove],
    ids=["flipped", "truncated", "emptied", "vanished"],
)
def test_a_damaged_entry_is_rebuilt(damage, while_open, cases, tmp_path):
    dataset = counted(cases, tmp_path)
    before = dataset[0]
    os.utime(entries(tmp_path)[0], (1, 1))  # else the damage could fall within the same tick of the clock
    dataset[0]
    damage(entries(tmp_path)[0])
    assert_same((dataset if while_open else counted(cases, tmp_path))[0], before)
    assert len(tally(tmp_path)) == 2


def test_the_whole_cache_may_vanish(cases, tmp_path):
    dataset = counted(cases, tmp_path)
    before = dataset[0]
    shutil.rmtree(tmp_path / "cache")
    assert_same(dataset[0], before)


def test_entries_are_private_and_mapped_read_only(cases, tmp_path):
    dataset = SharedCacheDataset(cases, [T.LoadImaged(KEYS), T.ToNumpyd(KEYS)], tmp_path / "cache")
    assert not (tmp_path / "cache").exists()
    dataset.prepare()
    assert not any(stat.S_IMODE(path.stat().st_mode) & 0o077 for path in (tmp_path / "cache").rglob("*"))
    image = dataset.mapped(0)["image"]
    with pytest.raises(ValueError, match="read-only"):
        image[0] = 0
    mappings = [line.split() for line in Path("/proc/self/maps").read_text().splitlines() if str(tmp_path) in line]
    assert {fields[1] for fields in mappings} == {"r--s"}
    assert not any(str(tmp_path).encode() in path.read_bytes() for path in entries(tmp_path))


def read_all(folder, locks):
    def refuse(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    if not locks:
        fcntl.flock = refuse
    cases = cases_in(folder / "data")
    for item, case in zip(counted(cases, folder, seconds=0.1), cases, strict=True):
        np.testing.assert_array_equal(item["image"], nib.load(case["image"]).get_fdata())


@pytest.mark.parametrize("locks", [True, False])
def test_concurrent_jobs_share_entries(locks, cases, tmp_path):
    for job in [harness.start_ranks(read_all, tmp_path, locks) for _ in range(3)]:
        job.succeed()
    assert len(entries(tmp_path)) == 5
    built = tally(tmp_path)
    assert built == [case["name"] for case in cases] or not locks
    read_all(tmp_path, True)
    assert tally(tmp_path) == built


def test_moved_data_keeps_its_entries_and_gives_its_new_paths(cases, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    list(counted(cases_in("./data"), tmp_path))
    shutil.move("data", "moved")
    moved = cases_in(tmp_path / "moved")
    assert [item["image"].meta["filename_or_obj"] for item in counted(moved, tmp_path)] == [c["image"] for c in moved]
    assert len(tally(tmp_path)) == 5


@pytest.mark.parametrize("spelling", ["{folder}/label.nii", "~/label.nii"])
def test_changed_content_is_noticed_at_the_same_size_and_time(spelling, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr("rankwise.core.cache.fingerprint.SETTLED_SECONDS", -1)  # remember digests at once
    for value in (1, 2):
        phantoms.save(tmp_path / "new.nii", np.full((4, 4, 4), value, np.uint8), np.eye(4))
        os.utime((tmp_path / "new.nii").replace(tmp_path / "label.nii"), (1, 1))
        assert SharedCacheDataset([spelling.format(folder=tmp_path)], T.LoadImage(), tmp_path / "c")[0].max() == value


def test_changed_arguments_are_noticed(cases, tmp_path):
    def first(offset):
        return SharedCacheDataset(cases, [T.LoadImaged(KEYS), T.ShiftIntensityd("image", offset)], tmp_path)[0]["image"]

    assert torch.equal(first(1) + 1, first(2))


def test_a_transform_with_no_fingerprint_is_cached_for_one_run(cases, tmp_path):
    for run in (1, 2):
        step = Tally(str(tmp_path / "tally"))
        step.lock = threading.Lock()
        with pytest.warns(UserWarning, match="this run only"):
            dataset = SharedCacheDataset(cases, [step, T.LoadImaged(KEYS)], tmp_path / "cache")
        assert_same(dataset[0], dataset[0])
        assert len(tally(tmp_path)) == run
        del dataset
        assert not entries(tmp_path)


def test_an_item_that_only_a_pickle_could_keep_is_not_cached(tmp_path):
    dataset = SharedCacheDataset([{"image": 1}], T.Lambdad("image", lambda x: {x}, track_meta=False), tmp_path)
    with pytest.warns(UserWarning, match="not cached"):
        assert dataset[0] == {"image": {1}}
    assert not entries(tmp_path)


def read_shard(folder):
    dataset = counted(cases_in(folder / "data"), folder, PartitionedCacheDataset)
    dataset.prepare()
    names = world.gather([batch["name"][0] for batch in DataLoader(dataset, shuffle=True, num_workers=1)])
    (folder / f"names_{world.current().rank}").write_text(json.dumps(names))
    with pytest.raises(UserError, match="use_distributed_sampler=False"):
        DistributedSampler(dataset)
    with pytest.raises(UserError, match="3 ranks and 2 cases"):
        len(PartitionedCacheDataset(dataset.data[:2], spleen()))
    world.disconnect()


def test_a_partitioned_pass_visits_every_case_in_equally_many_steps(cases, tmp_path):
    harness.start_ranks(read_shard, tmp_path, ranks=3).succeed()
    shards = json.loads((tmp_path / "names_0").read_text())
    assert [len(shard) for shard in shards] == [2, 2, 2]
    assert sorted(name for shard in shards for name in set(shard)) == tally(tmp_path) == [c["name"] for c in cases]
