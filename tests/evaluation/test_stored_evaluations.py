"""Every shape that evaluation.json has had opens, and gives a model card.

Each file in compatibility/evaluations is named after the commit that wrote it, from simulated
predictions. The format gained keys between those commits without a new version.
"""

from pathlib import Path

import pytest

from marginal_abuse.evaluation import EvaluationResult
from marginal_abuse.evaluation.render import render_markdown
from marginal_abuse.evaluation.summary import view_evaluations
from marginal_abuse.files import read_json, write_json
from marginal_abuse.tasks import dotted

STORED = Path(__file__).parents[1] / "compatibility"
FILES = sorted([*STORED.glob("evaluations/*.json"), *STORED.rglob("evaluation.json")])


@pytest.mark.parametrize("path", FILES, ids=lambda path: str(path.relative_to(STORED)))
def test_a_stored_evaluation_keeps_its_thresholds_and_its_verdict(path, tmp_path):
    stored, result = read_json(path), EvaluationResult.read(path)
    assert result.thresholds == {
        dotted(*names): view["threshold"]["value"]
        for names, view in view_evaluations(stored).items()
    }
    assert result.verdict.status == stored["verdict"]["status"]
    assert result.as_shipped == stored.get("as_shipped", False)
    write_json(tmp_path / "evaluation.json", result.to_json())
    assert EvaluationResult.read(tmp_path / "evaluation.json") == result
    record = {"simulated": True, "frozen": False, "encoder": "scratch", "checks": {}, "int8": None}
    record["training"] = {"n_items": 100, "n_votes": 500, "n_raters": 12}
    tokenizer = {"normalising": 0, "sentences": False}
    bundle = {"max_length": 128, "context": [], "tokenizer": tokenizer}
    card = render_markdown("card.md", result=result, record=record, bundle=bundle)
    assert f"{stored['test']['pr_auc']:.3f}" in card
