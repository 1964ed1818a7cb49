"""What Linux and glibc are told, so that a rank on a CPU runs at full speed. Imports no torch."""

import ctypes
import os
import platform
from contextlib import suppress

# glibc reads these only as a process starts. Huge pages spare page faults. The thread cache would hold on to the
# slivers beside a freed tensor, whose place is then too small for the next of its size, and the heap would grow.
GLIBC_TUNABLES = "glibc.malloc.hugetlb=1:glibc.malloc.tcache_count=0"


def keep_freed_memory() -> None:
    """glibc hands every large tensor back to the kernel, and the next step then pays a page fault for each 4 KiB."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max = -1, -4  # from malloc.h
        libc = ctypes.CDLL(None)
        libc.mallopt(mmap_max, 0)
        libc.mallopt(trim_threshold, -1)


def schedule_as_batch() -> None:
    """A thread that wakes then preempts none. With every core busy, gloo's collectives take a third of the time.

    It holds for this thread and those that it starts, so call it before making a process group.
    """
    if platform.system() == "Linux" and os.sched_getscheduler(0) == os.SCHED_OTHER:
        with suppress(OSError):  # some sandboxes have only the one policy
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
