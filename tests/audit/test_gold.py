import json

import numpy as np
import polars as pl
import pytest
from scipy.stats import binomtest
from sklearn.metrics import accuracy_score, recall_score

from marginal_abuse.aggregation import MajorityVote
from marginal_abuse.audit import audit
from marginal_abuse.audit.agreement import Gold


def with_gold(from_matrix, matrix, truth, **options):
    return from_matrix(matrix, gold=pl.Series(truth).replace(-1, None), **options)


def test_the_command_gives_scikit_learns_and_scipys_figures(cli, tmp_path, honest_votes):
    matrix, truth = honest_votes(300, 5, slip=np.array([0.05, 0.6, 0.6, 0.7, 0.7]))
    rows = [(i, f"r{r}", label) for i, row in enumerate(matrix) for r, label in enumerate(row)]
    rows.append((299, "saw no gold", 1))
    pl.DataFrame(rows, ["item", "rater", "label"], orient="row").write_csv(tmp_path / "votes.csv")
    truth, matrix = truth[:200], matrix[:200]
    pl.DataFrame({"item": range(200), "label": truth}).write_csv(gold := tmp_path / "gold.csv")
    options = [tmp_path / "votes.csv", "--methods", "bayesian"]
    result = cli("audit", *options, "--gold", gold, "--out", tmp_path / "out")
    summary = json.loads((tmp_path / "out/audit.json").read_text())
    raters = pl.read_csv(tmp_path / "out/raters.csv").rows_by_key("rater", named=True, unique=True)

    blind = cli("aggregate", tmp_path / "votes.csv", "--method", "bayesian").out
    labels, voted = pl.read_csv(blind.encode())["label"].to_numpy()[:200], matrix.sum(1) >= 3
    rater = {name.removeprefix("gold_"): v for name, v in raters["r1"].items() if "gold" in name}
    found = summary["aggregators"][0]["gold"]
    for figures, given in (
        (rater, matrix[:, 1]),
        (summary["gold"]["majority"], voted),
        (found, labels),
    ):
        exact = binomtest(int((given == truth).sum()), 200).proportion_ci()
        expected = {
            "n": 200,
            "accuracy": accuracy_score(truth, given),
            "accuracy_low": exact.low,
            "accuracy_high": exact.high,
            "sensitivity": recall_score(truth, given),
            "specificity": recall_score(truth, given, pos_label=0),
        }
        assert {name: figures[name] for name in expected} == pytest.approx(expected, abs=1e-6)
    changed = labels != voted
    mended = int((changed & (labels == truth)).sum())
    assert (found["n_mended"], found["n_spoilt"]) == (mended, changed.sum() - mended)
    assert found["p"] == pytest.approx(binomtest(mended, int(changed.sum())).pvalue)
    assert (raters["saw no gold"]["gold_n"], raters["saw no gold"]["gold_accuracy"]) == (0, None)
    for text in (result.out, (tmp_path / "out/report.html").read_text()):
        assert "Against the experts" in text
        assert f"{found['accuracy']:.1%}" in text


def test_gold_labels_reach_no_aggregator_and_no_verdict(from_matrix, honest_votes, monkeypatch):
    fit, seen = MajorityVote.fit, []
    monkeypatch.setattr(MajorityVote, "fit", lambda *a: seen.append(a[1].items.columns) or fit(*a))
    matrix, truth = honest_votes(100, 4, shares=(0.5, 0.3, 0.2))
    judged = audit(with_gold(from_matrix, matrix, truth, classes="abc"), ["majority", "bayesian"])
    blind = audit(from_matrix(matrix, "abc"), ["majority", "bayesian"])
    assert seen == [["item"]] * 2
    assert judged.raters.drop("^gold_.*$").equals(blind.raters)
    assert blind.summary["gold"] is None


def test_an_expert_among_raters_who_share_a_mistake_is_defended(from_matrix, honest_votes):
    matrix, _ = honest_votes(300, 6, slip=0.1, shares=(0.5, 0.5))
    matrix[:, 0] = truth = np.random.default_rng(1).integers(2, size=300)
    result = audit(with_gold(from_matrix, matrix, truth), [])
    assert result.summary["flagged_raters"] == ["r0000"]
    assert "The experts side with 1 flagged rater" in repr(result)


@pytest.mark.parametrize("size", [1, 10])
def test_intervals_and_tests_hold_when_groups_are_wrong_together(from_matrix, size):
    random, units = np.random.default_rng(0), np.arange(20 * size) // size
    truth = random.integers(2, size=len(units))
    wrong = (random.random((20, 400)) < 0.2)[units]  # 400 raters, each right on 80% of groups
    matrix = truth[:, None] ^ wrong
    rates = Gold(from_matrix(matrix), truth, units).judge_raters()
    covered = (rates["gold_accuracy_low"] <= 0.8) & (rates["gold_accuracy_high"] >= 0.8)
    assert covered.mean() >= 0.93
    pairs = [(Gold(from_matrix(matrix[:, [r]]), truth, units), matrix[:, r + 1]) for r in range(60)]
    assert np.mean([gold.judge_labels(labels)["p"] < 0.05 for gold, labels in pairs]) <= 0.05
