import platform
import subprocess
import sys

import pytest

# 400 MB of freed blocks, each held in the heap by a small one behind it.
PROGRAM = """
import ctypes, psutil
from qkconvert.devices import return_freed_memory
libc = ctypes.CDLL(None)
libc.malloc.restype, libc.free.argtypes = ctypes.c_void_p, [ctypes.c_void_p]
return_freed_memory()
blocks = [(ctypes.memset(libc.malloc(100_000), 1, 100_000), libc.malloc(5000))[0] for _ in range(4000)]
for block in blocks:
    libc.free(block)
before = psutil.Process().memory_info().rss
return_freed_memory()
print(before - psutil.Process().memory_info().rss)
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc keeps them")
def test_holes_in_the_heap_go_back_to_the_system():
    assert int(subprocess.run([sys.executable, "-c", PROGRAM], capture_output=True, check=True).stdout) > 300e6
