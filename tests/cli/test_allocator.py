import platform
import subprocess
import sys

import pytest

FAULTS = """
import resource, sys
from humble_lightning.allocator import keep_freed_memory
if sys.argv[1:]:
    keep_freed_memory()
for _ in range(3):
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    blocks = [b"x" * 2**23 for _ in range(8)]
    del blocks
print(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="a setting of glibc")
def test_freed_blocks_are_used_again_without_new_page_faults():
    usual, kept = (int(subprocess.check_output([sys.executable, "-c", FAULTS, *flag])) for flag in ([], ["keep"]))
    assert kept < usual / 4
