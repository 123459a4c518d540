"""glibc's malloc, set up for a CPU run that frees and allocates the same large tensors in every step."""

import ctypes
import os
import platform
import sys

from torchtrain.runtime.environment import has_gpu_files


def keep_freed_memory() -> None:
    """glibc hands large blocks back to the system when they are freed, and each step would fault them in again."""
    if sys.platform == "linux" and (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)):
        m_mxfast, m_trim_threshold, m_mmap_max = 1, -1, -4
        mallopt(m_mxfast, 0)  # for the reason below
        mallopt(m_trim_threshold, -1)
        mallopt(m_mmap_max, 0)


def restart_without_thread_cache() -> None:
    """Replace this program with itself, so call it first. Setting GLIBC_TUNABLES yourself turns this off.

    Aligning a tensor leaves a few spare bytes beside it. While malloc caches those, the freed tensor's place is too
    small for the next of its size, and the heap grows by a quarter. Only a new process can do without the cache.
    """
    debugged = sys.gettrace() or sys.getprofile() or "pdb" in sys.modules
    if "GLIBC_TUNABLES" not in os.environ and platform.libc_ver()[0] == "glibc" and not (has_gpu_files() or debugged):
        os.environ["GLIBC_TUNABLES"] = "glibc.malloc.tcache_count=0"
        os.execv(sys.executable, [sys.executable, *sys.orig_argv[1:]])
