import subprocess
import sys

PROGRAM = """
import numba, outer
from hwbed.core.jit import compiled
kernel = compiled(outer.outer, numba.int64(numba.int64), allocates=False)
print(kernel(1), sum(kernel.stats.cache_hits.values()))
"""


def test_the_disk_cache_is_used_and_notices_edits_in_other_files(tmp_path):
    (tmp_path / "outer.py").write_text("from inner import inner\ndef outer(x):\n    return inner(x)\n")

    def result(constant, operator):
        (tmp_path / "inner.py").write_text(
            f"STEP = {constant}\ndef inner(x):\n    return x {operator} STEP\n"
        )
        return subprocess.check_output([sys.executable, "-B", "-c", PROGRAM], cwd=tmp_path, text=True).split()

    assert result(10, "+") == ["11", "0"]
    assert result(10, "+") == ["11", "1"]
    assert result(20, "+") == ["21", "0"]
    assert result(20, "-") == ["-19", "0"]
