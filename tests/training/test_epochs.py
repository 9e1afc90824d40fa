"""How long a run trains when nobody says, and that stored runs and studies keep their length."""

from contextlib import nullcontext

import pytest
import yaml

from marginal_abuse.epochs import enough_epochs
from marginal_abuse.models.checkpoint import read_checkpoint
from marginal_abuse.study import compare
from marginal_abuse.study.config import read_study
from marginal_abuse.study.store import Store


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


def test_only_a_new_default_study_trains_longer(tmp_path, monkeypatch):
    class Planned(Exception):
        pass

    def stop(plan, store):
        raise Planned(plan.runs(plan.cells[0], plan.study.methods[0], {})[0])

    def first_run(**options):
        with pytest.raises(Planned) as planned:
            compare("simulated:n_items=1000", ["shared_rater"], out=tmp_path, folds=0, **options)
        run = planned.value.args[0]
        return run.settings["trainer"]["max_epochs"], run.key

    monkeypatch.setattr("marginal_abuse.study.outputs.describe_plan", stop)
    in_process = nullcontext(lambda function, *args: function(*args))
    monkeypatch.setattr("marginal_abuse.study.local.asking", lambda fitter: in_process)
    longer, spelled = first_run(), first_run(settings={"trainer.max_epochs": 7})
    assert longer == spelled
    assert first_run(config="methods")[0] == first_run(settings={"model.frozen": True})[0] == 2
    Store(tmp_path).save_plan(read_study("default", {}, {"path": "simulated"}, {}), [], 0, 0)
    assert first_run() == first_run(settings={"trainer.max_epochs": 2}) != longer
