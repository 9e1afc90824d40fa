import io
import re
from pathlib import Path

import polars as pl
import pytest

from marginal_abuse.aggregation import aggregate_votes
from marginal_abuse.data import simulate

VOTES = "item,rater,label\n007,a,yes\n007,b,no\n7,a,no\n7,b,no\n7,c,yes\n"
SIMULATED = "simulated:n_items=200,n_raters=8"


@pytest.fixture(autouse=True)
def _folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    Path("votes.csv").write_text(VOTES)


def table(result):
    assert result.status == 0, result.err
    return pl.read_csv(io.StringIO(result.out), schema_overrides={"item": pl.String})


def test_prints_labels_and_probabilities(cli):
    labels = table(cli("aggregate", "votes.csv"))
    assert labels.columns == ["item", "label", "n_votes", "p_0", "p_1"]
    assert labels.rows() == [("7", 0, 3, 2 / 3, 1 / 3), ("007", 1, 2, 0.5, 0.5)]


def test_keeps_splits_and_class_names(cli):
    rows = ["1,a,spam,train", "1,b,spam,train", "2,a,hate,test", "3,a,fine,test"]
    Path("votes.csv").write_text("\n".join(["item,rater,label,split", *rows]))
    labels = table(cli("aggregate", "votes.csv", "--split", "split"))
    assert labels.columns == ["item", "split", "label", "n_votes", "p_fine", "p_hate", "p_spam"]
    assert labels["label"].to_list() == ["spam", "hate", "fine"]


def test_writes_labels_and_rater_table(cli):
    args = ["--method", "bayesian", "--out", "labels.parquet", "--rater_table", "raters.csv"]
    assert cli("aggregate", SIMULATED, *args)[:2] == (0, "")
    assert len(pl.read_parquet("labels.parquet")) == 200
    assert pl.read_csv("raters.csv")["n_votes"].sum() == 1000


def test_settings_reach_the_method_and_alarms_reach_stderr(cli):
    low, high = (
        cli("aggregate", SIMULATED, "--method", "snorkel", *args)
        for args in (["--prior", 0.05], ["--prior", "[0.3,0.7]", "--settings.n_iter", 1])
    )
    assert table(low)["p_1"].mean() < table(high)["p_1"].mean()
    assert "step limit" not in low.err
    assert "warning: Snorkel: The model reached its step limit" in high.err


@pytest.mark.parametrize(
    "gold", ["item,label\n007,NO\n99,yes\n", "ID;Truth\r\n007;0\r\n7;\r\n", "item,label\n007,0.0\n"]
)
def test_gold_file_is_read_like_the_votes(cli, gold):
    Path("gold.csv").write_text(gold)
    result = cli("aggregate", "votes.csv", "--method", "bayesian", "--gold", "gold.csv")
    labels = dict(table(result).select("item", "p_1").rows())
    assert labels["007"] == 0
    assert 0 < labels["7"] < 1


@pytest.mark.parametrize(
    ("gold", "cause"),
    [
        ("item,label\n7,maybe\n", "'maybe'"),
        ("item,label\n7,yes\n7,no\n", "two gold labels"),
        ("item,label\n8,yes\n", "None of the gold items"),
        ("item,a,b\n7,yes,no\n", "`label` column"),
    ],
)
def test_bad_gold_file(cli, gold, cause):
    Path("gold.csv").write_text(gold)
    result = cli("aggregate", "votes.csv", "--method", "bayesian", "--gold", "gold.csv")
    assert (result.status, result.out) == (2, "")
    assert cause in result.err


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        ("--method best", "'flyingsquid'"),
        ("--method no.Such", "Cannot import"),
        ("--method pathlib.Path", "not a subclass of Aggregator"),
        ("--prior 0.1", "'prior'"),
        ("--method snorkel --prior 2", "`prior` must be"),
        ("--method bayesian --settings.n_iter many", "`n_iter` must be"),
        ("--method bayesian --settings.gold 3", "`gold` must be"),
        ("--method bayesian --gold absent.csv", "absent.csv"),
        ("--out votes.csv", "overwrite its input"),
        ("--out a.csv --rater_table a.csv", "both named a.csv"),
    ],
)
def test_mistakes_are_named(cli, args, cause):
    result = cli("aggregate", "votes.csv", *args.split())
    assert (result.status, result.out) == (2, "")
    assert cause in result.err
    assert Path("votes.csv").read_text() == VOTES


def test_the_manuals_plug_in_works_by_class_path(cli, small):
    from marginal_abuse.aggregation import LabelModel, get_aggregator

    manual = (Path(__file__).parents[2] / "docs" / "contributing.md").read_text()
    (code,) = re.findall(r"```python\n(# my_votes\.py\n.*?)```", manual, re.DOTALL)
    assert len(code.splitlines()) < 30
    Path("my_votes.py").write_text(code)
    args = ["--method", "my_votes.AtLeast", "--settings.votes", 1, "--rater_table", "raters.csv"]
    assert table(cli("aggregate", "votes.csv", *args))["label"].to_list() == [1, 1]
    model = get_aggregator("my_votes.AtLeast", votes=3).fit(small)
    assert LabelModel.from_state(model.state()) == model


def test_a_plug_in_that_gives_no_probabilities_is_refused(cli):
    Path("counting.py").write_text(
        "from marginal_abuse.aggregation import Aggregator, LabelModel\n"
        "class Counts(Aggregator, LabelModel):\n"
        "    def fit(self, annotations): return self\n"
        "    def predict_proba(self, annotations): return annotations.class_counts()\n"
    )
    result = cli("aggregate", "votes.csv", "--method", "counting.Counts")
    assert result.status == 2
    assert "not probabilities" in result.err


def test_gold_in_the_votes_own_words_raises_no_warning(cli):
    Path("votes.csv").write_text("item,rater,label\n1,a,toxic\n1,b,fine\n2,a,fine\n")
    Path("gold.csv").write_text("item,label\n1,toxic\n2,fine\n")
    result = cli(
        "aggregate", "votes.csv", "--positive=toxic", "--method=bayesian", "--gold=gold.csv"
    )
    assert table(result)["p_1"].to_list() == [1, 0]
    assert "a class of its own" not in result.err


def test_gold_that_reads_two_ways_is_refused(cli):
    Path("votes.csv").write_text("item,rater,label\n1,a,-1\n1,b,0\n2,a,1\n")
    Path("gold.csv").write_text("item,label\n1,1\n2,0\n")
    args = ["aggregate", "votes.csv", "--positive=-1", "--method", "bayesian", "--gold", "gold.csv"]
    assert "one thing as class names and another as" in cli(*args).err
    Path("gold.csv").write_text("item,label\n1,yes\n2,no\n")
    assert table(cli(*args))["p_1"].to_list() == [1, 0]


@pytest.mark.parametrize("method", ["majority", "bayesian", "snorkel", "wawa"])
def test_the_function_takes_a_frame_and_gives_the_commands_table(cli, tmp_path, method):
    frame = simulate(n_items=200, n_raters=8).annotations.to_crowdkit()
    frame.to_csv(tmp_path / "votes.csv", index=False)
    labels = aggregate_votes(frame.rename(columns={"label": "q"}), method, label="q")
    printed = cli("aggregate", tmp_path / "votes.csv", "--method", method).out
    assert labels.items.write_csv() == printed
    assert len(labels.raters) == 8
    assert repr(labels.results[""]).startswith("200 items labelled by ")
    assert repr(labels.results[""]) in repr(labels)
    assert len(repr(labels)) < 1000
    assert len(repr(labels.results[""].model)) < 40
