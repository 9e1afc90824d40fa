"""A bundle keeps its subject, its target and its verdicts. The data is simulated.

v7's labels were in the column `is_spam`. Its action `remove` is unfit and has no threshold, and
`review` is fit. scores.csv is what `score` gave.
"""

import pickle
import shutil
from pathlib import Path

import polars as pl
import pytest
from polars.testing import assert_frame_equal

from marginal_abuse.files import read_json, write_json
from marginal_abuse.serving import Scorer, score

STORED = Path(__file__).parent / "v7"
SCORES = pl.read_csv(STORED / "scores.csv", schema_overrides={"item": str, "flagged": bool})


@pytest.fixture(params=[6, 7])
def bundle(request, tmp_path):
    """A copy of the bundle, and one without the keys that version 6 lacked."""
    folder = shutil.copytree(STORED / "bundle", tmp_path / "bundle")
    manifest = read_json(folder / "bundle.json") | {"format_version": request.param}
    if request.param == 6:
        del manifest["subject"], manifest["target"], manifest["unfit"]
    write_json(folder / "bundle.json", manifest)
    return folder


def test_it_scores_as_it_did_and_knows_its_promises(bundle, caplog):
    assert_frame_equal(score(bundle, SCORES), SCORES.drop("text"), abs_tol=1e-5)
    assert "The model was found unfit to ship" in caplog.text
    scorer = Scorer.load(bundle)
    assert scorer.unfit == [""]
    assert (scorer.bundle.target.confidence, scorer.bundle.target.prevalence) == (0.9, 0.05)
    assert scorer.model_id == Scorer.load(STORED / "bundle").model_id


def test_only_a_new_bundle_has_a_subject():
    assert Scorer.load(STORED / "bundle").subject == "spam"
    assert Scorer.load(STORED.parent / "v6/bundle").subject is None


def test_muting_stops_what_is_unfit_unless_it_was_set_by_hand(bundle):
    manifest = read_json(bundle / "bundle.json")
    write_json(bundle / "bundle.json", manifest | {"threshold": 0.5})
    scorer = Scorer.load(bundle)
    by_hand = Scorer.load(bundle, threshold=0.5)
    before = scorer.table(SCORES["text"])
    assert set(before["action"]) == {"remove", "allow"}
    loud = scorer.model_id
    assert loud == by_hand.model_id != Scorer.load(bundle, threshold=0.6).model_id

    scorer.mute_unfit()
    for muted in (scorer, pickle.loads(pickle.dumps(scorer))):
        assert not muted.flags(SCORES["text"]).any()
        assert muted.actions(SCORES["text"]) == SCORES["action"].to_list()
        assert (muted.unfit, muted.model_id) == ([""], scorer.model_id)
    assert scorer.model_id != loud
    by_hand.mute_unfit()
    assert (by_hand.unfit, by_hand.model_id) == ([], loud)

    manifest["actions"][1]["verdict"]["status"] = "unfit"
    write_json(bundle / "bundle.json", manifest)
    scorer = Scorer.load(bundle)
    scorer.mute_unfit()
    assert set(scorer.actions(SCORES["text"])) == {"allow"}
