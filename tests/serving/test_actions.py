"""A run and its bundle give each text the first action that applies. The data is simulated."""

import pickle
import shutil
from dataclasses import replace
from importlib import import_module

import httpx
import pytest

from marginal_abuse import UserError
from marginal_abuse.files import read_json, write_json
from marginal_abuse.serving import Scorer, score, serve
from marginal_abuse.shipping import evaluate, export

exporting = import_module("marginal_abuse.shipping.export")
ACTIONS = [
    {"name": "hide", "recall": 0.2},
    {"name": "ban", "precision": 0.999},
    {"name": "review", "recall": 0.6},
]


@pytest.fixture(scope="module")
def acting(exported, stored, tmp_path_factory):
    """A run with actions, its bundle, its test texts, and its actions' thresholds by name."""
    root = tmp_path_factory.mktemp("acting")
    run = shutil.copytree(exported[0], root / "run")
    thresholds = {a["name"]: a["threshold"] for a in evaluate(run, actions=ACTIONS).actions}
    return run, export(run, root / "bundle").path, stored(run)["text"], thresholds


def expected(probabilities, hide, review):
    return ["hide" if p >= hide else "review" if p >= review else "allow" for p in probabilities]


def test_every_way_to_score_gives_the_same_actions(acting, tmp_path):
    run, bundle, texts, thresholds = acting
    table = score(bundle, texts.to_frame())
    wanted = expected(table["probability"], thresholds["hide"], thresholds["review"])
    assert set(wanted) == {"hide", "review", "allow"}
    assert (table.columns[-1], table["action"].to_list()) == ("action", wanted)
    assert table["flagged"].to_list() == [action == "hide" for action in wanted]
    assert pickle.loads(pickle.dumps(Scorer.load(run))).actions(texts) == wanted
    with serve(bundle, port=0) as server, httpx.Client(base_url=server.url, trust_env=False) as web:
        results = web.post("/score", json={"texts": texts.to_list()}).json()["results"]
        metrics = web.get("/metrics").text
    assert [result["action"] for result in results] == wanted
    assert f'actions_total{{action="review"}} {wanted.count("review")}.0' in metrics
    # A run whose predictions are newer than its evaluation chooses the same actions again.
    path = shutil.copytree(run, tmp_path / "run") / "evaluation/evaluation.json"
    write_json(path, read_json(path) | {"predictions_sha256": {}, "actions": []})
    assert Scorer.load(tmp_path / "run").actions(texts) == wanted


def test_a_threshold_moves_the_first_action(acting):
    _, bundle, texts, thresholds = acting
    moved = (thresholds["hide"] + thresholds["review"]) / 2
    table = pickle.loads(pickle.dumps(Scorer.load(bundle, threshold=moved))).table(texts)
    assert table["action"].to_list() == expected(table["probability"], moved, thresholds["review"])
    assert table["flagged"].to_list() == (table["action"] == "hide").to_list()
    assert table["action"].to_list() != Scorer.load(bundle).actions(texts)


def test_an_action_with_no_threshold_is_named_everywhere(acting, cli, tmp_path):
    run, bundle, texts, _ = acting
    texts.to_frame().write_csv(tmp_path / "texts.csv")
    warning = "never apply, as the data supports no threshold: 'ban'"
    assert warning in cli("export", run, "--out", tmp_path / "bundle").err
    assert warning in cli("score", bundle, tmp_path / "texts.csv").err
    assert "| ban | 99.9% precision | never applies |" in (bundle / "README.md").read_text()


def test_with_no_target_there_is_no_action(exported):
    scorer = Scorer.load(exported[1])
    assert scorer.table(["a text"]).columns[-1] == "n_windows"
    with pytest.raises(UserError, match="no actions"):
        scorer.actions(["a text"])


def test_int8_has_its_own_thresholds_and_must_have_each(acting, exported, tmp_path, monkeypatch):
    run, _, _, thresholds = acting
    # Converting is slow, and these weights have been converted already.
    for name in ("write_graph", "write_int8_graph"):
        source = exported[1] / ("model.onnx" if name == "write_graph" else "model.int8.onnx")
        monkeypatch.setattr(
            f"marginal_abuse.serving.graphs.{name}",
            lambda _, path, *__, source=source: shutil.copy(source, path),
        )
    result = export(run, tmp_path / "both", int8=True, int8_tolerance=1)
    int8, onnx = (
        Scorer.load(result, backend=name).action_thresholds[-1]["threshold"]
        for name in ("int8", "onnx")
    )
    assert onnx == thresholds["review"] != int8 == result.actions[-1]["threshold"]
    real = exporting.Assessment

    def losing_the_last(validation, test, target, **options):
        actions = [*ACTIONS[:2], ACTIONS[2] | {"recall": 0.999}]
        return real(validation, test, replace(target, actions=actions), **options)

    monkeypatch.setattr(exporting, "Assessment", losing_the_last)
    assert Scorer.load(export(run, tmp_path / "one", int8=True, int8_tolerance=1)).backend == "onnx"
