"""A study of several questions of mixed kinds, really trained."""

import numpy as np
import pytest

from marginal_abuse.evaluation import Predictions, compute_metrics
from marginal_abuse.study import compare


def test_methods_are_compared_on_the_mean_over_questions_and_each_is_shown(tmp_path):
    options = {"encoder": "scratch", "frozen": True, "seeds": 1, "workers": 1}
    data = "simulated:n_items=400,n_raters=6,questions=3"
    study = compare(data, ["shared_rater"], out=tmp_path, folds=2, **options)
    (cell,) = study.summary["cells"]
    row = cell["methods"][1]
    assert list(row["questions"]) == ["rude", "severity", "target"]
    runs = [
        compute_metrics(Predictions.load(path))
        for path in tmp_path.glob("runs/*/test/predictions.parquet")
        if "SharedRater" in Predictions.load(path).metadata["method"]
        and len(Predictions.load(path)) == 200
    ]
    assert len(runs) == 2
    for name, figures in row["questions"].items():
        expected = np.mean([run["questions"][name]["cross_entropy"] for run in runs])
        assert figures["cross_entropy"] == pytest.approx(expected)
    mean = np.mean([run["cross_entropy"] for run in runs])
    assert row["test"]["cross_entropy"]["mean"] == pytest.approx(mean, abs=2e-3)
    assert "for each question" in (tmp_path / "report.html").read_text()
    assert (study.run / "best.ckpt").is_file()
