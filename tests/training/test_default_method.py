import os

import pytest
import yaml

from marginal_abuse.training.parsing import DEFAULT_METHOD, resolve


@pytest.fixture
def method(cli):
    def chosen(*options):
        result = cli("fit", *options, "--print_config")
        assert result.status == 0, result.err
        settings = yaml.safe_load(result.out)
        aggregator = settings["data"]["aggregator"] or {"class_path": "MajorityVote"}
        classes = (part["class_path"].split(".")[-1] for part in (settings["model"], aggregator))
        return (*classes, settings["data"]["soft"])

    return chosen


@pytest.mark.parametrize(
    "options",
    [
        [],
        ["--config", "configs/data/simulated.yaml", "--model.encoder", "scratch"],
        ["--config=configs/paper.yaml", "--data", '{"batch_size": 4}'],
        ["--ckpt_path", "null"],
    ],
)
def test_options_that_name_no_method_get_the_default(method, options):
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
        (["--method", "snorkel"], ("Baseline", "Snorkel", True)),
        (["--model.readout", "native"], ("Baseline", "MajorityVote", True)),
        (["--model", "Baseline"], ("Baseline", "MajorityVote", False)),
        (["--config=configs/method/multi_task.yaml"], ("MultiTask", "MajorityVote", False)),
    ],
)
def test_nothing_of_the_default_is_mixed_into_a_named_method(method, options, expected):
    assert method(*options) == expected


def test_an_unknown_aggregator_gets_the_list_of_names(cli):
    result = cli("fit", "--data.aggregator=bayes")
    assert (result.status, "'bayesian'" in result.err) == (2, True)


def test_targets_in_a_config_file_name_a_method(method, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "mine.yaml").write_text("data:\n  aggregator: {class_path: Snorkel}\n")
    assert method("--config=~/mine.yaml") == ("Baseline", "Snorkel", False)


def test_a_piped_config_is_read_once(method):
    reader, writer = os.pipe()
    os.write(writer, b"data: {soft: true}")
    os.close(writer)
    assert method(f"--config=/dev/fd/{reader}") == ("Baseline", "MajorityVote", True)
    os.close(reader)


def test_settings_in_python_name_a_method_as_options_do():
    assert resolve([{"model.encoder": "scratch"}])["model"].endswith("SharedRater")
    for layer in ({"data.soft": True}, {"data": {"aggregator": "Snorkel"}}, {"model": "Baseline"}):
        assert resolve([layer])["model"].endswith("Baseline")


def test_print_config_shows_the_default(cli):
    printed = yaml.safe_load(cli("fit", "--print_config").out)
    assert printed["model"]["class_path"].endswith("SharedRater")
