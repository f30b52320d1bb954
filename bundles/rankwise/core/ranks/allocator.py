"""Steering glibc's allocator. With another C library, these functions do nothing."""

import ctypes
import mmap
import platform
import resource
from contextlib import suppress
from functools import cache
from pathlib import Path

_TRIM_THRESHOLD, _MMAP_THRESHOLD, _MMAP_MAX = -1, -3, -4  # option numbers, from malloc.h
_USUAL_MMAP_MAX = 65536
# Below the highest trim threshold, 2 GiB, or freeing it would hand it back.
HUGE_HEAP_BYTES = 7 * 2**28


def _glibc() -> ctypes.CDLL | None:
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def _addresses_are_free() -> bool:
    """Not so under `ulimit -v` or strict overcommit."""
    with suppress(OSError):
        if Path("/proc/sys/vm/overcommit_memory").read_text().strip() == "2":
            return False
    return resource.getrlimit(resource.RLIMIT_AS)[0] == resource.RLIM_INFINITY


@cache
def tune_process() -> None:
    """For computing on the CPU: keep freed memory, in huge pages, instead of faulting in each activation anew."""
    if not (libc := _glibc()):
        return
    # Growing the heap for larger blocks would fragment it by gigabytes. Older versions refuse the first size.
    if not libc.mallopt(_MMAP_THRESHOLD, 2**26):
        libc.mallopt(_MMAP_THRESHOLD, 2**25)
    libc.mallopt(_TRIM_THRESHOLD, 2**31 - 1)
    if not (hasattr(mmap, "MADV_HUGEPAGE") and _addresses_are_free()):
        return
    # glibc reads its own switch for huge pages only when a process starts. So the heap is grown now, and marked. That
    # takes addresses, and no memory until blocks of any size are cut from them.
    libc.malloc.restype = ctypes.c_void_p
    libc.mallopt(_MMAP_MAX, 0)
    block = libc.malloc(ctypes.c_size_t(HUGE_HEAP_BYTES))
    libc.mallopt(_MMAP_MAX, _USUAL_MMAP_MAX)
    if block:
        start = ctypes.c_void_p(block - block % mmap.PAGESIZE)
        libc.madvise(start, ctypes.c_size_t(HUGE_HEAP_BYTES), mmap.MADV_HUGEPAGE)
        libc.free(ctypes.c_void_p(block))


def release_freed_memory() -> None:
    """Hand it back to the system. The heap shrinks, so call `tune_process` afterwards and not before."""
    if libc := _glibc():
        libc.malloc_trim(0)
    tune_process.cache_clear()
