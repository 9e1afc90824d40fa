import csv
import json
import subprocess
import sys

import pytest

from marginal_abuse.audit import audit
from marginal_abuse.data import simulate

FILES = ["audit.json", "items.csv", "raters.csv", "report.html"]


def write(path, rows, header=("item", "rater", "label")):
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([header, *rows])
    return path


def read(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def summary_in(folder):
    return json.loads((folder / "audit.json").read_text(encoding="utf-8"))


def test_a_simulated_crowd_gets_four_files_and_a_summary(cli, tmp_path):
    result = cli("audit", "simulated:n_items=1500,n_raters=12,n_spammers=2", "--out", tmp_path)
    assert result.status == 0
    assert sorted(path.name for path in tmp_path.iterdir()) == FILES
    assert "Simulated labels" in result.out
    assert "2 of 12 raters are flagged (2 random)" in result.out
    summary, raters = summary_in(tmp_path), read(tmp_path / "raters.csv")
    assert [summary[key] for key in ("n_items", "n_raters", "n_votes")] == [1500, 12, 7500]
    assert summary["flagged_raters"] == [row["rater"] for row in raters[:-3:-1]]
    for method in ("majority", "dawid_skene", "snorkel", "flyingsquid", "bayesian"):
        assert float(raters[0][f"accuracy_{method}"]) > float(raters[-1][f"accuracy_{method}"])
    assert len(read(tmp_path / "items.csv")) == 1500


def test_counts_drops_and_repeats_match_a_hand_count(cli, tmp_path):
    rows = ["1,a,1", "1,a,1", "1,b,0", "2,a,0", "2,a,1", "2,a,1", "2,b,1", "3,a,0", "3,b,"]
    labels = write(tmp_path / "labels.csv", [row.split(",") for row in rows])
    assert cli("audit", labels, "--out", tmp_path, "--methods", "majority").status == 0
    summary = summary_in(tmp_path)
    assert (summary["n_votes"], sum(summary["dropped"].values())) == (5, 4)
    assert [summary[key] for key in ("n_tied", "n_unanimous", "n_single_vote")] == [1, 1, 1]
    assert summary["prevalence"] == pytest.approx(2 / 3)
    assert summary["leaks"] == summary["splits"] == []
    raters = {row["rater"]: row for row in read(tmp_path / "raters.csv")}
    assert (raters["a"]["n_repeated"], raters["a"]["repeat_consistency"]) == ("2", "0.5")
    assert (raters["b"]["n_repeated"], raters["b"]["repeat_consistency"]) == ("0", "")


def test_an_aggregator_that_cannot_run_is_reported(cli, tmp_path):
    result = cli("audit", "simulated:n_items=200,n_raters=2,votes_per_item=2", "--out", tmp_path)
    assert result.status == 0
    errors = {t["method"]: t["error"] for t in summary_in(tmp_path)["aggregators"] if t["error"]}
    assert list(errors) == ["flyingsquid"]
    assert "three raters" in errors["flyingsquid"]
    assert errors["flyingsquid"] in result.err
    assert "cannot run" in result.out
    assert "cannot run" in (tmp_path / "report.html").read_text(encoding="utf-8")


def test_alarms_are_in_the_details_and_not_in_the_summary(cli, tmp_path):
    path = "simulated:n_items=200,n_raters=400,votes_per_item=2"
    result = cli("audit", path, "--out", tmp_path, "--methods", "dawid_skene")
    alarms = {a["kind"]: a["message"] for a in summary_in(tmp_path)["aggregators"][0]["alarms"]}
    assert "alarm" not in (result.out + str(summary_in(tmp_path)["findings"])).lower()
    assert alarms["overlap"] not in result.err
    assert alarms["overlap"] in (tmp_path / "report.html").read_text(encoding="utf-8")


def test_many_classes_need_no_positive(cli, tmp_path, honest_votes):
    matrix, _ = honest_votes(60, 4, shares=(0.5, 0.3, 0.2))
    names = ["fine", "rude", "hateful"]
    rows = [(i, r, names[label]) for i, row in enumerate(matrix) for r, label in enumerate(row)]
    assert cli("audit", write(tmp_path / "labels.csv", rows), "--out", tmp_path).status == 0
    assert summary_in(tmp_path)["prevalence"] is None
    assert {row["label"] for row in read(tmp_path / "items.csv")} == set(names)


def test_formulas_and_markup_stay_text(cli, tmp_path, monkeypatch):
    monkeypatch.undo()  # a name that is taken for mathematics fails only when it is drawn
    raters = ["=1+1", "[red]x[/bold]", "\x1b[2Jy", "$\\frac{$"]
    rows = [(f"+a{i}", rater, i % 2, f"@SUM(A{i})") for i in range(4) for rater in raters]
    labels = write(tmp_path / "labels.csv", rows, ("item", "rater", "label", "text"))
    result = cli("audit", labels, "--out", tmp_path, "--methods", "majority")
    assert result.status == 0
    assert "[red]x[/bold]" in result.out
    assert "\x1b" not in result.out + result.err
    assert "'=1+1" in [row["rater"] for row in read(tmp_path / "raters.csv")]
    assert {row["item"][0] + row["text"][0] for row in read(tmp_path / "items.csv")} == {"''"}


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--out", "."], "overwrite its input"),
        (["--out", "items.csv"], "is a file"),
        (["--out", "new", "--methods", "majority,nope"], "'nope'"),
    ],
)
def test_mistakes_are_named_and_nothing_is_written(cli, tmp_path, monkeypatch, options, cause):
    monkeypatch.chdir(tmp_path)
    labels = write(tmp_path / "items.csv", [(1, "a", 0), (1, "b", 1)])
    before = labels.read_bytes()
    result = cli("audit", labels, *options)
    assert result.status == 2
    assert cause in result.err
    assert list(tmp_path.iterdir()) == [labels]
    assert labels.read_bytes() == before


def test_an_audit_never_imports_torch(tmp_path):
    code = (
        "import sys; from marginal_abuse.cli import main; "
        "assert main(['audit', 'simulated:n_items=100', '--out', sys.argv[1]]) == 0; "
        "assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code, tmp_path], check=True, capture_output=True)


def test_the_function_takes_a_frame_and_writes_what_the_command_does(cli, tmp_path):
    votes = simulate(n_items=300, n_raters=8).annotations
    frame = votes.to_crowdkit().rename(columns={"label": "toxic"})
    frame.to_csv(labels := tmp_path / "labels.csv", index=False)
    cli("audit", labels, "--label=toxic", "--methods=bayesian", "--out", tmp_path / "command")
    result = audit(frame, ["bayesian"], label="toxic", out=tmp_path / "function")
    assert summary_in(tmp_path / "command") == summary_in(tmp_path / "function") == result.summary
    assert repr(result).startswith("Audit of 1,500 votes by 8 raters on 300 items\n- ")
    assert len(repr(result)) < 1000


def test_the_advice_on_flagged_raters_names_the_setting(cli, tmp_path):
    path = "simulated:n_items=600,n_raters=8,n_spammers=1"
    assert (
        "--data.exclude_raters flagged" in cli("audit", path, "--methods=", "--out", tmp_path).out
    )
    assert "exclude_raters&nbsp;flagged" in (tmp_path / "report.html").read_text(encoding="utf-8")
