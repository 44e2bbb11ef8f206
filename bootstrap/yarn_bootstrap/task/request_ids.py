"""Fixes a fault in TensorFlow 2.22 that aborts about one distributed step in 40,000.

A server refuses any request whose id is among the last 100,000 that it saw: "The same RunGraph (Worker) request was
received twice". Ids come from a generator that each thread seeds with 32 bits, and every step runs on a new thread, so
they collide by chance. The aborted step has used up its batch, and a queue runner that meets the error dies of it.

No setting changes this. So we point the library's link to that generator at its process-wide one, which has the same
signature and yields 64 bits.
"""

import ctypes
import logging
import mmap
import struct
from pathlib import Path

_PER_THREAD = "_ZN3tsl6random16ThreadLocalNew64Ev"
_PER_PROCESS = "_ZN3tsl6random5New64Ev"
_NEXT_ID = "_ZN10tensorflow18GetUniqueRequestIdEv"
_LIBRARY = "libtensorflow_cc.so"

_libc = ctypes.CDLL(None, use_errno=True)
_libc.memmem.restype = ctypes.c_void_p
_libc.memmem.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_char_p, ctypes.c_size_t]
_libc.mprotect.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
_done = False


def make_unique() -> None:
    """Call it after importing TensorFlow. It draws nothing from the process-wide generator, so forks still differ."""
    global _done
    if not _done:
        _done = True
        try:
            _relink()
        except (AttributeError, LookupError, OSError) as error:
            logging.warning("this build of TensorFlow may abort a step now and then, as 'received twice': %r", error)


def _relink() -> None:
    mappings = [line.split(maxsplit=5) for line in Path("/proc/self/maps").read_text().splitlines() if _LIBRARY in line]
    library = ctypes.CDLL(mappings[0][5])
    old, new = (
        struct.pack("P", ctypes.cast(library[name], ctypes.c_void_p).value) for name in (_PER_THREAD, _PER_PROCESS)
    )
    library[_NEXT_ID]()  # in case the link is only made on first use
    for span, access, *_ in reversed(mappings):  # the table of links is near the end
        start, end = (int(bound, 16) for bound in span.split("-"))
        if access.startswith("r") and "x" not in access and (slot := _libc.memmem(start, end - start, old, len(old))):
            page = slot - slot % mmap.PAGESIZE
            if _libc.mprotect(page, mmap.PAGESIZE, mmap.PROT_READ | mmap.PROT_WRITE):
                raise OSError(ctypes.get_errno(), "cannot write to the table of links")
            ctypes.memmove(slot, new, len(new))
            _libc.mprotect(page, mmap.PAGESIZE, mmap.PROT_READ | (mmap.PROT_WRITE if "w" in access else 0))
            return
    raise LookupError(f"{_LIBRARY} has no link to {_PER_THREAD}")
