"""Finding a GPU's faults without one.

Tensors on the `meta` device have shapes and no values. Under a `Meter`, code that uses them is refused where CUDA would
refuse it, and whatever would make the host wait for a GPU is counted, with the line that did it.
"""

import time
import traceback
from collections import Counter
from contextlib import ExitStack
from importlib import import_module
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

META = torch.device("meta")
aten = torch.ops.aten
SHAPED_BY_VALUES = {"nonzero", "masked_select", "_unique2", "unique_dim", "unique_consecutive", "bincount", "equal"}
INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
# These have no `meta` kernel, and change their arguments in place.
IN_PLACE = {"_fused_sgd_", "_amp_foreach_non_finite_check_and_unscale_", "_amp_update_scale_"}


def _caller():
    frames = [frame for frame in traceback.extract_stack() if "site-packages" not in frame.filename]
    frame = next(frame for frame in reversed(frames) if frame.filename != __file__)
    return f"{frame.filename.rpartition('/')[2]}:{frame.name}"


def _is_pinned(tensor):
    return getattr(tensor.untyped_storage(), "was_pinned", False)


def _pin(tensor, *_):
    copy = tensor.clone()
    copy.untyped_storage().was_pinned = True
    return copy


class _PythonNumbers(TorchFunctionMode):
    """On CUDA they are copied from the host. On `meta` no operator shows that."""

    def __init__(self, meter):
        super().__init__()
        self.meter = meter

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result, name = function(*args, **kwargs or {}), getattr(function, "__name__", "")
        if name in ("__getitem__", "__setitem__"):
            indices = args[1] if isinstance(args[1], tuple) else [args[1]]
            copies = args[0].is_meta and any(isinstance(index, list | range | np.ndarray) for index in indices)
        else:
            is_maker = name in ("tensor", "as_tensor", "new_tensor") and result.is_meta
            copies = is_maker and not isinstance(args[name == "new_tensor"], torch.Tensor | np.ndarray)
        if copies:
            self.meter.blocking_copies[_caller()] += 1
        return result


class Meter(TorchDispatchMode):
    """`waits` and `blocking_copies` count by caller. Whatever is read from the device is all ones.

    Waiting for an event counts unless a `new_step` has come since it was recorded.
    """

    def __init__(self):
        super().__init__()
        self.step = 0
        self.reset()

    def reset(self):
        self.waits, self.blocking_copies = Counter(), Counter()
        self.kernels = self.copies = self.largest_bytes = 0

    def new_step(self):
        self.step += 1

    def __enter__(self):
        meter = self

        class Event:
            def __init__(self, enable_timing=False):
                pass

            def record(self):
                self.step, self.time = meter.step, time.perf_counter()

            def synchronize(self):
                if self.step == meter.step:
                    meter.waits[_caller()] += 1

            def elapsed_time(self, later):
                return 1000 * (later.time - self.time)

        self.patches = ExitStack()
        self.patches.enter_context(patch.object(torch.Tensor, "pin_memory", _pin))
        self.patches.enter_context(patch.object(torch, "meta", SimpleNamespace(Event=Event), create=True))
        self.patches.enter_context(_PythonNumbers(self))
        for name in ("sgd", "adam"):
            self.patches.enter_context(
                patch.object(import_module(f"torch.optim.{name}"), "_device_dtype_check_for_fused")
            )
        return super().__enter__()

    def __exit__(self, *error):
        self.patches.close()
        return super().__exit__(*error)

    def _copy(self, source, target, non_blocking):
        self.copies += 1
        if target != META and not non_blocking:
            self.waits[_caller()] += 1
        elif target == META and not (non_blocking and _is_pinned(source)):
            self.blocking_copies[_caller()] += 1

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, operator.overloadpacket.__name__
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        on_device = any(tensor.is_meta for tensor in tensors)
        if name == "_to_copy" and (target := kwargs.get("device") or args[0].device) != args[0].device:
            self._copy(args[0], target, kwargs.get("non_blocking"))
            if on_device:
                return torch.ones(args[0].shape, dtype=kwargs.get("dtype") or args[0].dtype)
        elif name == "copy_" and args[0].device != args[1].device:
            self._copy(args[1], args[0].device, args[2] if len(args) > 2 else False)
            return args[0] if args[0].is_meta else args[0].fill_(1)
        elif on_device:
            if name == "_local_scalar_dense":
                self.waits[_caller()] += 1
                return 1.0 if args[0].is_floating_point() else True if args[0].dtype == torch.bool else 1
            indices = [index for index in args[1] if index is not None] if name in INDEXING else []
            if name in SHAPED_BY_VALUES or any(index.dtype == torch.bool for index in indices):
                raise RuntimeError(f"{operator} waits for the device to learn a shape, in {_caller()}.")
            if any(not index.is_meta for index in indices):
                self.blocking_copies[_caller()] += 1
            elif any(not tensor.is_meta and tensor.ndim for tensor in tensors):
                raise RuntimeError(f"{operator} mixes devices, in {_caller()}.")
        if on_device and name in IN_PLACE:
            self.kernels += 1
            return args[0] if name == "_amp_update_scale_" else None
        result = operator(*args, **kwargs)
        made = [leaf for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor) and leaf.is_meta]
        if (made or on_device) and not operator.is_view:
            self.kernels += 1
            self.largest_bytes = max([self.largest_bytes, *(tensor.nbytes for tensor in made)])
        return result
