import polars as pl
import pytest

from marginal_abuse.errors import UserError
from marginal_abuse.tables import write_table, write_tables

FRAME = pl.DataFrame({"=name": ["=1+1", "-11", "@a", "-1+A1", " +x", "007", None]})


def test_csv_neutralises_formulas_but_not_numbers(capsys):
    write_table(FRAME, None)
    lines = ["'=name", "'=1+1", "-11", "'@a", "'-1+A1", "' +x", "007", ""]
    assert capsys.readouterr().out.splitlines() == lines


@pytest.mark.parametrize(
    ("name", "read"), [("t.parquet", pl.read_parquet), ("t.jsonl", pl.read_ndjson)]
)
def test_other_formats_are_exact(tmp_path, name, read):
    write_tables(FRAME.iter_slices(2), tmp_path / name)
    assert read(tmp_path / name).equals(FRAME)


def test_a_failed_write_keeps_the_old_file(tmp_path):
    def frames():
        yield FRAME
        raise UserError("bad row")

    (out := tmp_path / "t.csv").write_text("old")
    with pytest.raises(UserError, match="bad row"):
        write_tables(frames(), out)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]
