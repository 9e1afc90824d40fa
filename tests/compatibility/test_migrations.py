"""The table of stored formats and moved classes."""

import pytest
import torch

from marginal_abuse import UserError, training
from marginal_abuse.aggregation import FlyingSquid
from marginal_abuse.migrations import FORMATS, upgraded, version_of


@pytest.mark.parametrize("kind", FORMATS)
def test_todays_version_is_unchanged_and_a_later_one_is_refused(kind):
    today = version_of(kind) | {"content": 1}
    assert upgraded(kind, today) == today
    with pytest.raises(UserError, match="Upgrade marginal-abuse"):
        upgraded(kind, {"format_version": today["format_version"] + 1})


@pytest.mark.parametrize("content", [[], {}, {"format_version": True}, {"format_version": 0}])
def test_a_file_of_another_program_is_refused(content):
    with pytest.raises(UserError, match=r"x\.json has no format version"):
        upgraded("study", content, "x.json")


def test_a_checkpoint_that_names_a_moved_aggregator_scores_alike(tmp_path):
    settings = {"data.aggregator": "marginal_abuse.aggregation.FlyingSquid", "trainer.max_steps": 2}
    run = training.fit(
        "simulated:n_items=200", "majority", encoder="scratch", out=tmp_path, settings=settings
    )
    before = training.test(run).predictions
    checkpoint = torch.load(run.best, weights_only=True)
    aggregator = checkpoint["datamodule_hyper_parameters"]["aggregator"]
    aggregator["class_path"] = "marginal_abuse.aggregation.triplet.FlyingSquid"
    torch.save(checkpoint, run.best)
    after = training.test(run).predictions
    assert after.table.equals(before.table)
    assert FlyingSquid.__name__ in after.metadata["method"]
