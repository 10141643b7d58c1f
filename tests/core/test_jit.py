import subprocess
import sys

import numba
import numpy as np

from hwbed.core.jit import compiled

PROGRAM = """
import numba, outer
from hwbed.core.jit import compiled
kernel = compiled(outer.outer, numba.int64(numba.int64), allocates=False)
print(kernel(1), sum(kernel.stats.cache_hits.values()))
"""


def _moved(table, row, column):
    table[column, row] = table[row, column]
    return table[row][column] + table[row][-1] + table[row, column:][0]


def _outer(table, row, column):
    return _moved(table, row, column)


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


def test_helpers_that_are_compiled_at_once_index_arrays_as_numpy_does():
    table = np.arange(12).reshape(3, 4)
    expected = _moved(table.copy(), 2, 1)
    signature = numba.int64(numba.int64[:, ::1], numba.int32, numba.int64)
    assert compiled(_outer, signature, allocates=False, at_once=True)(table, 2, 1) == expected == 9 + 11 + 9
    assert table[1, 2] == 9


def test_the_cache_survives_a_move_of_a_class_in_the_signature(tmp_path):
    (tmp_path / "kernel.py").write_text("def first(pair):\n    return pair.a\n")
    for home in ("old_home", "new_home"):
        (module := tmp_path / f"{home}.py").write_text(
            "import collections\nPair = collections.namedtuple('Pair', 'a b')"
        )
        code = (
            f"import numba, kernel; from {home} import Pair; from hwbed.core.jit import compiled; "
            "print(compiled(kernel.first, (numba.typeof(Pair(7, 1.0)),), allocates=False)(Pair(7, 1.0)))"
        )
        done = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True)
        assert done.stdout == "7\n", done.stderr
        module.unlink()
