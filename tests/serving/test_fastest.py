"""A plain `export` adds ONNX where it can, and never fails for it. int8 must be asked for."""

import shutil
from importlib import import_module

import pytest

from marginal_abuse.evaluation import Target
from marginal_abuse.serving import Scorer, graphs
from marginal_abuse.shipping import evaluate, export

exporting = import_module("marginal_abuse.shipping.export")


@pytest.fixture
def _wide(exported, monkeypatch):
    """The tiny encoder counts as one that is worth converting. Its graph is there already."""
    converted = exported[1] / "model.onnx"
    monkeypatch.setattr(exporting, "_LEAST_WIDTH", 1)
    monkeypatch.setattr(graphs, "write_graph", lambda _, path, *__: shutil.copy(converted, path))


@pytest.mark.usefixtures("_wide")
@pytest.mark.parametrize(
    ("options", "backend"), [([], "onnx"), (["--int8"], "int8"), (["--no_onnx"], "torch")]
)
def test_the_default_backend(cli, run, tmp_path, options, backend):
    result = cli("export", run, "--out", out := tmp_path / "b", "--int8_tolerance=1", *options)
    assert (result.status, Scorer.load(out).backend) == (0, backend)


@pytest.mark.usefixtures("_wide")
def test_python_adds_onnx_as_the_command_does(run, tmp_path):
    assert Scorer.load(export(run, tmp_path / "b")).backend == "onnx"


def test_a_deleted_backend_gives_way_to_the_next(cli, bundle, tmp_path):
    (texts := tmp_path / "texts.csv").write_text("text\nhello\n")
    for name, backend in (("model.int8.onnx", "onnx"), ("model.onnx", "torch")):
        (bundle / name).unlink()
        result = cli("score", bundle, texts)
        assert result.out == cli("score", bundle, texts, "--backend", backend).out != ""
        assert "Not using 'int8'" in result.err
    assert "incomplete" in cli("score", bundle, texts, "--backend=int8").err


def test_options_that_would_be_ignored_are_named(cli, run, tmp_path):
    assert "cannot go with" in cli("export", run, "--out", tmp_path, "--int8", "--no_onnx").err
    assert "which was not given" in cli("distil", run, "--text", "comment").err
    target, note = [run, "--target_recall=0.5"], "`export` will not use this threshold"
    assert note in cli("evaluate", *target, "--out", tmp_path / "elsewhere").err
    assert note not in cli("evaluate", *target).err


@pytest.mark.usefixtures("_wide")
def test_a_missing_extra_is_named(cli, run, tmp_path, monkeypatch):
    monkeypatch.setattr(exporting, "find_spec", lambda name: None)
    result = cli("export", run, "--out", out := tmp_path / "b")
    assert (Scorer.load(out).backend, "marginal-abuse[onnx]" in result.err) == ("torch", True)


@pytest.mark.usefixtures("_wide")
def test_a_failed_conversion_stops_only_an_export_that_asked_for_it(
    cli, run, tmp_path, monkeypatch
):
    def write_graph(_, path, *__):
        path.write_text("not a graph")
        path.with_name("model.int8.onnx").write_text("its rounded copy")

    monkeypatch.setattr(graphs, "write_graph", write_graph)
    result = cli("export", run, "--out", out := tmp_path / "b")
    assert (Scorer.load(out).backend, "does not convert" in result.err) == ("torch", True)
    assert not list(out.glob("*.onnx"))
    assert cli("export", run, "--out", tmp_path / "asked", "--onnx").status == 2


@pytest.mark.usefixtures("_wide")
def test_int8_is_tested_on_gold_and_never_costs_a_threshold(
    cli, run, stored, tmp_path, monkeypatch
):
    def card(name):
        cli("export", run, "--out", tmp_path / name, "--int8", "--int8_tolerance=1")
        return (tmp_path / name / "README.md").read_text()

    evaluate(run, gold=stored(run).select("item", "label"))
    assert "test items have experts' labels" in card("gold")
    assert Scorer.load(tmp_path / "gold").backend == "int8"
    real, strict = exporting.Assessment, Target(precision=0.999)
    monkeypatch.setattr(exporting, "Assessment", lambda *given, **_: real(*given[:2], strict))
    assert "left out, because float32 meets a target much better" in card("target")
    scorer = Scorer.load(tmp_path / "target")
    assert (scorer.backend, scorer.threshold is None) == ("onnx", False)
    evaluate(run, target_recall=0.6)
    lax = Target(recall=0.1)  # it stands in for a threshold that falls much higher
    monkeypatch.setattr(exporting, "Assessment", lambda *given, **_: real(*given[:2], lax))
    assert "left out, because float32 meets a target much better" in card("recall")
