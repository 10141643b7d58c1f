"""What users stored with a release opens whole."""

import json

import pytest
import stored_files


@pytest.mark.filterwarnings("ignore::hwbed.methods.antic.FitWarning")
@pytest.mark.parametrize("name", stored_files.NAMES)
def test_a_stored_file_reads_as_it_did(name, tmp_path):
    expected = json.loads((stored_files.STORED / name / "expected.json").read_text())
    assert stored_files.opened(name, tmp_path / name) == pytest.approx(expected, rel=1e-3, abs=1e-5)
