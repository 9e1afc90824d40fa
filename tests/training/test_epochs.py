"""How long a run trains when nobody says, and that stored runs keep their length."""

import pytest
import yaml

from marginal_abuse.models.checkpoint import read_checkpoint
from marginal_abuse.training.config import enough_epochs


@pytest.mark.parametrize(
    ("n_items", "step_size", "epochs"),
    [(6592, 32, 2), (2398, 32, 2), (2368, 32, 3), (784, 32, 6), (6592, 256, 6), (40, 32, 10)],
)
def test_few_steps_get_more_epochs(n_items, step_size, epochs):
    assert enough_epochs(n_items, step_size) == epochs


def test_fit_records_the_epochs_that_it_chose_and_a_resumed_run_keeps_its_own(
    cli, fit_args, trained, tmp_path
):
    def steps_and_epochs(run, *options):
        command = [part for part in fit_args(run, *options) if "max_epochs" not in part]
        assert cli(*command).status == 0
        config = yaml.safe_load((run / "config.yaml").read_text())
        return read_checkpoint(run / "last.ckpt")["global_step"], config["trainer"]["max_epochs"]

    assert steps_and_epochs(tmp_path / "new", "majority", "--data.batch_size=4") == (6 * 26, 6)
    assert steps_and_epochs(trained, "multi_label", "--resume") == (2 * 7, 2)
