import os

import pytest
import yaml

from marginal_abuse.training.default_method import DEFAULT_METHOD
from marginal_abuse.training.settings import Settings, resolve


def method(*options):
    settings = yaml.safe_load(Settings("fit", [], options).as_yaml())
    aggregator = settings["data"]["aggregator"] or {"class_path": "MajorityVote"}
    classes = (part["class_path"].split(".")[-1] for part in (settings["model"], aggregator))
    return (*classes, settings["data"]["soft"])


@pytest.mark.parametrize(
    "options",
    [
        [],
        ["--config", "configs/data/simulated.yaml", "--model.encoder", "scratch"],
        ["--config=configs/paper.yaml", "--data", '{"batch_size": 4}'],
        ["--ckpt_path", "null"],
    ],
)
def test_options_that_name_no_method_get_the_default(options):
    assert method(*options) == method(f"--config=configs/method/{DEFAULT_METHOD}.yaml")


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        (["-c", "configs/method/majority.yaml"], ("Baseline", "MajorityVote", False)),
        (["--data.soft", "true"], ("Baseline", "MajorityVote", True)),
        (["--data.soft=false"], ("Baseline", "MajorityVote", False)),
        (["--data", "soft: true"], ("Baseline", "MajorityVote", True)),
        (["--data.aggregator", "Snorkel"], ("Baseline", "Snorkel", False)),
        (["--data.aggregator", "bayesian"], ("Baseline", "Bayesian", False)),
        (["--data.aggregator=mace"], ("Baseline", "CrowdKit", False)),
        (
            ["--data.aggregator=with_text", "--data.aggregator.encoder=x", "--data.soft=true"],
            ("Baseline", "WithText", True),
        ),
        (["--data.aggregator=null"], ("Baseline", "MajorityVote", False)),
        (["--model", "Baseline"], ("Baseline", "MajorityVote", False)),
        (["--config=configs/method/multi_task.yaml"], ("MultiTask", "MajorityVote", False)),
    ],
)
def test_nothing_of_the_default_is_mixed_into_a_named_method(options, expected):
    assert method(*options) == expected


def test_an_unknown_aggregator_gets_the_list_of_names(cli):
    result = cli("fit", "--data.aggregator=bayes")
    assert (result.status, "'bayesian'" in result.err) == (2, True)


def test_targets_in_a_config_file_name_a_method(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "mine.yaml").write_text("data:\n  aggregator: {class_path: Snorkel}\n")
    assert method("--config=~/mine.yaml") == ("Baseline", "Snorkel", False)


def test_a_piped_config_needs_the_method_named_first(cli, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    result = cli("fit", "--config", tmp_path / "pipe")
    assert result.status == 2
    assert "Name the method before it" in result.err


def test_settings_in_python_name_a_method_as_options_do():
    assert resolve({"model.encoder": "scratch"})["model"]["class_path"].endswith("SharedRater")
    for layer in ({"data.soft": True}, {"data": {"aggregator": "Snorkel"}}, {"model": "Baseline"}):
        assert resolve(layer)["model"]["class_path"].endswith("Baseline")


def test_print_config_shows_the_default(cli):
    printed = yaml.safe_load(cli("fit", "--print_config").out)
    assert printed["model"]["class_path"].endswith("SharedRater")
