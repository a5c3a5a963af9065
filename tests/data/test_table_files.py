import pytest

from fl_common.errors import UserError
from fl_lightning.data.table_files import parts_of, read_parts


def test_a_table_in_two_formats_is_refused_by_name(tmp_path):
    for name in ("north.csv", "south.csv"):
        (tmp_path / name).write_text("x\n1\n")
    assert [part.file.name for part in parts_of(tmp_path)] == ["north.csv", "south.csv"]
    (tmp_path / "south.tsv").write_text("x\n1\n")
    with pytest.raises(UserError, match="south exists in two formats"):
        parts_of(tmp_path)


@pytest.mark.parametrize("text", ['{"a": "x", "b": 1}\n\n{"a": "y"}\n', ' [\n{"a": "x", "b": 1},\n{"a": "y"}]'])
def test_json_lines_and_a_json_list_give_one_table(tmp_path, text):
    (file := tmp_path / "rows.json").write_text(text)
    table, _ = read_parts(parts_of(file), {}, [])
    assert table.cells == {"a": ["x", "y"], "b": ["1", ""]} and table.place(1) in ("line 3", "entry 2")
