import pytest

from fl_common.errors import UserError
from fl_lightning.data.table_files import parts_of


def test_a_table_in_two_formats_is_refused_by_name(tmp_path):
    for name in ("north.csv", "south.csv"):
        (tmp_path / name).write_text("x\n1\n")
    assert [part.file.name for part in parts_of(tmp_path)] == ["north.csv", "south.csv"]
    (tmp_path / "south.tsv").write_text("x\n1\n")
    with pytest.raises(UserError, match="south is there in two formats"):
        parts_of(tmp_path)
