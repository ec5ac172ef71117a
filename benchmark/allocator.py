"""A setting of the C library that speeds up drawing on a CPU. It holds for a whole process, so only ours get it."""

import ctypes
import platform


def reuse_freed_memory() -> None:
    """By default glibc hands freed tensors back to the system, and paging them in again costs a tenth of the time."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, top_pad, mmap_threshold = -1, -2, -3  # from malloc.h
        for setting, megabytes in ((trim_threshold, 256), (top_pad, 64), (mmap_threshold, 32)):
            ctypes.CDLL(None).mallopt(setting, megabytes * 2**20)
