"""A setting for the processes that this package owns: the command and ensemble workers."""

import ctypes
import platform

# mallopt's parameters, from glibc's malloc.h.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3


def keep_freed_memory() -> None:
    """Makes glibc keep freed blocks for reuse. With any other C library it does nothing.

    By default glibc hands large freed blocks back at once, and every pass then faults its activations' pages in again.
    """
    library, _ = platform.libc_ver()
    if library != "glibc":
        return
    mallopt = ctypes.CDLL(None).mallopt
    mallopt(_M_TRIM_THRESHOLD, 2**30)
    mallopt(_M_MMAP_THRESHOLD, 2**25)  # the most that it takes
