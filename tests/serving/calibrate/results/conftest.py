import json

import pytest

from hwbed.serving.calibrate.results.files import read_results


@pytest.fixture
def read(tmp_path):
    """Save records, a line for each, and return the file's results."""

    def saved(*records, name="result.json", notes=None, **options):
        (tmp_path / name).write_text("\n".join(json.dumps(record) for record in records))
        return read_results(tmp_path / name, [] if notes is None else notes, **options)

    return saved
