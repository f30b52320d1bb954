"""NCCL's rules, checked over gloo: ranks issue their collectives in one order, and use one group at a time.

Those that DDP makes from C++ at its start are not seen. It waits for each.
"""

import json
from itertools import combinations
from types import SimpleNamespace

import monai.bundle
import pytest
import torch
import torch.distributed as dist

import harness
from rankwise.core.ranks import world

pytestmark = pytest.mark.slow

RANKS = 4
BATCH_DICE = {"loss#enabled": True, "loss#loss#batch": True}
# Of small buckets, all but the last are sent while the backward pass goes on.
SMALL = {"ddp": {"bucket_cap_mb": 0.01}, "patch_size": [16, 8, 8], "epochs": 1, "steps_per_epoch": 2, "fold": "all"}
MODES = {
    "accumulated batch Dice, unevenly": {**BATCH_DICE, "global_batch_size": 5, "micro_batch_size": 1},
    "BatchNorm, with a rank that sits out": {"network_def#norm_name": "batch", "global_batch_size": 3},
    "two teams, accumulated batch Dice": {**BATCH_DICE, "ranks_per_patch": 2, "micro_batch_size": 1},
    "a team and a rank that sits out, in fp16": {"ranks_per_patch": 3, "global_batch_size": 1, "precision": "fp16"},
}


class Recorder:
    """Notes each collective's kind, group and size, and the other groups that were busy when it was issued."""

    def __init__(self):
        self.calls, self.busy = [], []
        all_reduce, exchange, backward = dist.all_reduce, dist.batch_isend_irecv, torch.Tensor.backward

        def noted_all_reduce(tensor, *more, group=None, async_op=False, **named):
            name = self.note("all_reduce", group, tensor.numel())
            self.busy += [("gradients", name)] * async_op
            return all_reduce(tensor, *more, group=group, async_op=async_op, **named)

        def noted_exchange(operations):
            self.busy.append(entry := ("halos", self.note("exchange", operations[0].group, None)))
            return [*exchange(operations), SimpleNamespace(wait=lambda: self.busy.remove(entry))]

        def noted_backward(*arguments, **named):
            backward(*arguments, **named)  # at whose end DDP waits
            self.busy = [entry for entry in self.busy if entry[0] != "gradients"]

        dist.all_reduce, dist.batch_isend_irecv, torch.Tensor.backward = (
            noted_all_reduce,
            noted_exchange,
            noted_backward,
        )

    def note(self, kind, group, size):
        group = group or dist.group.WORLD
        call = {"kind": kind, "group": group.group_name, "ranks": dist.get_process_group_ranks(group), "size": size}
        self.calls.append({**call, "during": sorted({what for what, name in self.busy if name != group.group_name})})
        return group.group_name


def record_all_modes(dataset, folder):
    dist.init_process_group("gloo")
    recorder, calls = Recorder(), {}
    for number, (mode, changes) in enumerate(MODES.items()):
        files = harness.configs(overlay={**harness.TINY_NETWORK, **harness.TINY, **SMALL, **changes})
        monai.bundle.run(config_file=files, dataset_dir=str(dataset), output_dir=str(folder / str(number)))
        calls[mode], recorder.calls = recorder.calls, []
    (folder / f"{world.current().rank}.json").write_text(json.dumps(calls))
    dist.destroy_process_group()


def test_ranks_keep_one_order_and_use_one_group_at_a_time(dataset, tmp_path):
    harness.start_ranks(record_all_modes, dataset, tmp_path, ranks=RANKS).wait(400).succeed()
    recorded = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(RANKS)]
    for mode, changes in MODES.items():
        calls = [own[mode] for own in recorded]
        assert len(calls[0]) > 4, mode
        assert ("exchange" in {call["kind"] for call in calls[0]}) == ("ranks_per_patch" in changes), mode
        assert [call for own in calls for call in own if call["during"]] == [], mode
        for pair in combinations(range(RANKS), 2):
            first, second = ([call for call in calls[rank] if {*pair} <= {*call["ranks"]}] for rank in pair)
            assert first == second, (mode, pair)
