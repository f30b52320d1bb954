"""Tuning the allocator reserves addresses once, takes no memory for them, and respects a limit on them."""

import json
import platform
import subprocess
import sys

import pytest

from rankwise.core.ranks import allocator

SCRIPT = """
import json, resource, runpy, sys
import psutil
if sys.argv[2] == "limited":
    resource.setrlimit(resource.RLIMIT_AS, (2**33, 2**33))
allocator = runpy.run_path(sys.argv[1])
process, kept = psutil.Process(), []
before = process.memory_info()
for _ in range(10):
    allocator["tune_process"]()
    kept.append(bytes(2**24))
after = process.memory_info()
print(json.dumps([after.vms - before.vms, after.rss - before.rss]))
"""

pytestmark = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")


def growth(mode):
    return json.loads(subprocess.check_output([sys.executable, "-c", SCRIPT, allocator.__file__, mode], timeout=60))


@pytest.mark.skipif(not allocator._addresses_are_free(), reason="addresses are limited here")
def test_the_heap_is_reserved_once_and_takes_no_memory():
    addresses, resident = growth("free")
    assert addresses == pytest.approx(allocator.HUGE_HEAP_BYTES, abs=2**24)
    assert resident < 2**28


def test_nothing_is_reserved_under_a_limit_on_addresses():
    assert growth("limited")[0] < 2**28
