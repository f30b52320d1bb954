"""A rewritten error keeps its first line, and its remedy fits. The texts are those of torch, gloo, NCCL and Triton."""

import errno
import socket
from datetime import timedelta

import numpy as np
import pytest
import torch
from torch._dynamo.exc import BackendCompilerFailed
from torch._inductor.exc import InductorError, InvalidCxxCompiler, TritonMissing
from torch.distributed import DistBackendError, DistNetworkError, TCPStore

from rankwise.core.ranks import failure, remedies

GLOO = "[/pytorch/third_party/gloo/gloo/transport/tcp/pair.cc:544]"
TRITON_SHARED = (
    "out of resource: shared memory, Required: 131072, Hardware limit: 101376. "
    "Reducing block sizes or `num_stages` may help."
)
WORKER = "Caught RuntimeError in DataLoader worker process 0.\nOriginal Traceback (most recent call last):\n  ...\n"
OutOfResources = type("OutOfResources", (Exception,), {})


def nccl(kind, last):
    summary = {
        "Remote": "remote process exited or there was a network error",
        "System": "unhandled system error (run with NCCL_DEBUG=INFO for details)",
        "UnhandledCuda": "unhandled cuda error (run with NCCL_DEBUG=INFO for details)",
        "InvalidUsage": "invalid usage (run with NCCL_DEBUG=WARN for details)",
    }[kind]
    where = "/pytorch/torch/csrc/distributed/c10d/NCCLUtils.hpp:268"
    return DistBackendError(
        f"NCCL error in: {where}, {summary}, NCCL version 2.21.5\nnccl{kind}Error: A call failed.\nLast error:\n{last}"
    )


def inductor(inner):
    return InductorError(inner, None)


CASES = [
    (RuntimeError(f"{GLOO} Connection closed by peer [10.0.0.2]:4711"), remedies.LOST_PEER),
    (RuntimeError(f"{GLOO} Read error [10.0.0.2]:4711: Connection reset by peer"), remedies.LOST_PEER),
    (DistNetworkError("Failed to recv, got 0 bytes. Connection was likely closed."), remedies.LOST_PEER),
    (nccl("Remote", "socketProgressOpt: Call to recv from 10.0.0.2<33759> failed : Broken pipe"), remedies.LOST_PEER),
    (RuntimeError(f"{GLOO} Read error [10.0.0.2]:4711: Connection timed out"), "cannot reach each other"),
    (RuntimeError(f"{GLOO} Read error [10.0.0.2]:4711: No route to host"), "cannot reach each other"),
    (RuntimeError(f"Gloo connectFullMesh failed with {GLOO} no error"), "GLOO_SOCKET_IFNAME"),
    (RuntimeError(f"[enforce fail at {GLOO[1:]} ifa != nullptr. Unable to find address for: ib0"), "or unset them"),
    (nccl("Remote", "socketPollConnect: Connect to 10.0.0.2<45763> returned 113(No route to host)"), "cannot reach"),
    (
        nccl("System", "socketStartConnect: Connect to 10.0.0.2<45763> failed : Software caused connection abort"),
        "reach",
    ),
    (nccl("Remote", "NET/IB : Got completion from peer 10.0.0.2<4711> with error 12"), "NCCL_IB_DISABLE"),
    (nccl("InvalidUsage", "Duplicate GPU detected : rank 0 and rank 1 both on CUDA device 1000"), "share a GPU"),
    (
        nccl("System", "Error while creating shared memory segment /dev/shm/nccl-KWfVyt (size 5967872)"),
        "NCCL cannot use",
    ),
    (nccl("UnhandledCuda", "Cuda failure 101 'invalid device ordinal'"), "--gpus-per-node"),
    (nccl("UnhandledCuda", "Cuda failure 2 'out of memory'"), "Out of device memory"),
    (nccl("UnhandledCuda", "Cuda failure 'operation not supported'"), "NCCL_DEBUG=INFO shows"),
    (OutOfResources(TRITON_SHARED), "compiled kernel needs more"),
    (inductor(OutOfResources(TRITON_SHARED)), "compiled kernel needs more"),
    (RuntimeError("No valid triton configs. OutOfMemoryError: out of resource: triton_mm Required: 327680"), "kernel"),
    (TritonMissing(None), "Install the Triton"),
    (inductor(RuntimeError("Failed to find C compiler. Please specify via CC environment variable.")), "Set CC"),
    (inductor(InvalidCxxCompiler()), "Set CC"),
    (inductor(RuntimeError("C++ compile error\n\nmain.cpp:1: fatal error: Python.h: No such file")), "python3-dev"),
    (inductor(OSError(errno.ENOSPC, "No space left on device")), "TORCHINDUCTOR_CACHE_DIR"),
    (BackendCompilerFailed(print, KeyError("buf3"), None), "torch.compile failed"),
    (torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB."), "Out of device memory. nvidia-smi"),
    (RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"), "device memory"),
    (RuntimeError("CUDA error: no kernel image is available for execution on the device"), "no kernels for this GPU"),
    (RuntimeError("The NVIDIA driver on your system is too old (found version 11080)."), "update the driver"),
    (RuntimeError(WORKER + "unable to write to file </torch_1_2_0>: No space left on device (28)"), "--shm-size"),
    (RuntimeError("unable to mmap 64 bytes from file </torch_1_2_0>: Cannot allocate memory (12)"), "host memory"),
    (
        RuntimeError("unable to open shared memory object </torch_1_2_0> in read-write mode: Too many open files (24)"),
        "ulimit -n",
    ),
    (
        RuntimeError(
            "DataLoader worker (pid 7) is killed by signal: Bus error. It is possible that dataloader's workers are "
            "out of shared memory. Please try to raise your shared memory limit."
        ),
        "--shm-size",
    ),
    (RuntimeError("DataLoader worker (pid 7) is killed by signal: Killed. "), "--mem"),
    (RuntimeError("DataLoader worker (pid 7) is killed by signal: Segmentation fault. "), "where it crashes"),
    (OSError(errno.EDQUOT, "Disk quota exceeded", "/scratch/a.case"), "No space left to write"),
]


@pytest.mark.parametrize(("error", "advice"), CASES)
def test_the_original_stays_and_the_remedy_fits(error, advice):
    *original, remedy = failure.describe(error).splitlines()
    assert original[0] == f"{type(error).__name__}: {str(error).splitlines()[0].strip()}"
    assert advice in remedy
    assert (remedy == remedies.LOST_PEER) == (advice == remedies.LOST_PEER)
    if isinstance(error, DistBackendError):
        assert str(error).splitlines()[-1] in original


def test_a_compilers_own_error_is_kept():
    assert "KeyError: 'buf3'" in failure.describe(BackendCompilerFailed(print, KeyError("buf3"), None))


@pytest.mark.parametrize("allocate", [lambda: torch.empty(2**58), lambda: np.empty(2**58, np.uint8)])
def test_the_hosts_memory_is_not_the_devices(allocate):
    with pytest.raises((RuntimeError, MemoryError)) as caught:
        allocate()
    assert failure.describe(caught.value).splitlines()[-1].startswith("Out of host memory. Ask the queue")


def test_memory_that_runs_out_in_caching_does_not_blame_the_batch():
    class Cases(torch.utils.data.Dataset):
        def prepare(self):
            raise MemoryError("Unable to allocate 9.00 GiB for an array")

    class Trainer:
        def run(self):
            Cases().prepare()

    with pytest.raises(MemoryError) as caught:
        Trainer().run()
    assert "Preprocessing a case" in failure.describe(caught.value)
    assert "micro_batch_size" not in failure.describe(caught.value)


def test_a_port_that_is_taken():
    with socket.create_server(("", 0)) as holder, pytest.raises(RuntimeError) as caught:
        TCPStore("127.0.0.1", holder.getsockname()[1], 1, True, timedelta(seconds=5))
    assert "Set MASTER_PORT" in failure.describe(caught.value)


@pytest.mark.parametrize(
    "error",
    [
        RuntimeError("ITK ERROR: NiftiImageIO: Read error in case_1.nii.gz"),
        ConnectionResetError(errno.ECONNRESET, "Connection reset by peer"),
        KeyError("shared memory"),
        RuntimeError("CUDA error: an illegal memory access was encountered"),
    ],
)
def test_other_errors_keep_their_traceback(error):
    assert failure.remedy(error) is None


def test_an_error_that_was_being_handled_is_not_the_cause():
    error = IndexError("in the retry")
    error.__context__ = torch.OutOfMemoryError("CUDA out of memory.")
    assert failure.describe(error) == "IndexError: in the retry"
