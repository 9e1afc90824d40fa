"""`distil`: a student learns a teacher's scores, and no held-out text."""

import numpy as np
import polars as pl
import pytest

from marginal_abuse import UserError, training
from marginal_abuse.evaluation import Predictions
from marginal_abuse.serving import Scorer
from marginal_abuse.shipping import distil, export
from marginal_abuse.shipping.run_predictions import run_assessment
from marginal_abuse.training import RunFolder, test, validate
from marginal_abuse.training.distillation import read_unlabelled
from marginal_abuse.training.parsing import RunCLI, resolve

QUIET = {"trainer.enable_progress_bar": False, "trainer.logger": False, "model.max_length": 16}


def fit(labels, out, steps=2, **source):
    settings = QUIET | {"trainer.max_steps": steps}
    options = {"encoder": "scratch", "settings": settings, "score": ["val", "test"]}
    return training.fit(labels, out=out, **options, **source)


def scored(run, split="test"):
    return pl.read_parquet(RunFolder.of(run).predictions(split))


def learnt_by(student, *layers):
    return RunCLI(resolve([RunFolder.of(student).config, *layers]).items()).datamodule.split(
        "train"
    )


def votes_on(texts, **columns):
    rows = pl.DataFrame({"item": texts, "text": texts, **columns}).with_row_index("label")
    return rows.with_columns(pl.col("label") % 2).join(
        pl.DataFrame({"rater": [*"ab"]}), how="cross"
    )


def test_a_student_learns_its_teacher_and_no_held_out_text(cli, tmp_path):
    teacher = fit("simulated:n_items=200,n_raters=8,prevalence=0.4", tmp_path / "teacher", 60)
    held = [*scored(teacher)["text"], *scored(teacher, "val")["text"]]
    new = [" ".join(text.split()[::-1]) + " too" for text in held]
    copies = [copy for text in held for copy in (f" {text.upper()}", f"@ann {text}!!")]
    texts = [*new, *copies, new[0], " "]
    pl.DataFrame({"id": range(len(texts)), "comment": texts}).write_csv(tmp_path / "more.csv")
    options = ["--encoder=scratch", "--texts", tmp_path / "more.csv", "--epochs=30"]
    options += ["--config", "configs/trainer/cpu.yaml"]
    result = cli("distil", teacher, *options, "--out", student := tmp_path / "student")
    assert (result.status, result.out) == (0, f"{student / 'best.ckpt'}\n"), result.err
    assert f"Adding {len(new)} unlabelled texts." in result.err
    assert f"validation or test texts ({len(copies)})" in result.err

    learnt = learnt_by(student)
    assert set(learnt.items["text"]) & {*texts, *held} == set(new)
    taught = Scorer.load(teacher).predict(learnt.items)["score"]
    np.testing.assert_allclose(learnt.targets[""], taught, atol=1e-5)

    ours, theirs = scored(student), scored(teacher)
    assert ours["item"].equals(theirs["item"])
    assert np.corrcoef(ours["score"], theirs["score"])[0, 1] > 0.7
    assert cli("evaluate", student, "--against", teacher).status == 0
    assert cli("export", student, "--out", tmp_path / "fast", "--transformers").status == 0
    assert "already holds a run" in cli("distil", teacher, *options, "--out", student).err
    assert "no checkpoint file" in cli("distil", tmp_path).err


def test_a_student_skips_near_copies_of_test_texts_and_keeps_its_teachers_new_items(tmp_path):
    texts = [*(f"text {n}" for n in range(40)), "Text 38!", "text, 25"]
    splits = ["train"] * 20 + ["val"] * 10 + ["test"] * 10 + ["train"] * 2
    run = fit(votes_on(texts, split=splits).rename({"label": "sexist"}), tmp_path / "run")
    is_new = [False] * 7 + [True] * 3  # as after a warm start
    path = run.predictions("test")
    Predictions.load(path).with_columns(came_later=is_new).save(path)
    student = distil(run, "scratch", out=tmp_path / "student", epochs=1)
    assert set(learnt_by(student).items["text"]) == set(texts[:20])
    assert len(scored(student)) == 10
    assert Scorer.load(student).subject == "sexist"
    assert list(run_assessment(student).test.table["came_later"]) == is_new


def test_a_bundle_teaches_given_labels_that_it_never_saw(cli, trained, tmp_path):
    bundle = export(trained, tmp_path / "bundle", onnx=False).path
    votes_on([f"text {n}" for n in range(60)]).write_csv(labels := tmp_path / "labels.csv")
    command = ["distil", bundle, "--encoder=scratch", "--epochs=1", "--out", tmp_path / "student"]
    assert "give --labels" in cli(*command).err
    assert "--unseen" in cli(*command, "--labels", labels).err
    result = cli(*command, "--labels", labels, "--positive=1", "--unseen")
    assert result.status == 0, result.err
    learnt = learnt_by(tmp_path / "student")
    taught = Scorer.load(trained).predict(learnt.items)["score"]
    np.testing.assert_allclose(learnt.targets[""], taught, atol=1e-5)


def test_the_teacher_runs_where_the_trainer_does(trained, tmp_path, monkeypatch):
    devices, load = [], Scorer.load

    def noting(path, **options):
        devices.append(options["device"])
        return load(path, **options)

    monkeypatch.setattr(Scorer, "load", noting)
    settings = QUIET | {"trainer.accelerator": "cpu", "trainer.max_steps": 1}
    distil(trained, "scratch", out=tmp_path / "student", settings=settings)
    assert devices == ["cpu"]


def test_held_out_texts_stay_unseen_in_any_context_and_after_they_leave_the_file(tmp_path):
    labels = votes_on([f"text {n}" for n in range(100)], post=[f"post {n}" for n in range(100)])
    labels.write_csv(path := tmp_path / "labels.csv")
    run = fit(path, tmp_path / "run", context="post")
    held = [*scored(run, "val")["text"], *scored(run)["text"]]
    labels.filter(~pl.col("text").is_in(held[::3])).write_csv(path)
    more = pl.DataFrame({"text": [*held, "new"], "post": ""})
    student = distil(run, "scratch", texts=more, out=tmp_path / "student", epochs=1)
    assert set(learnt_by(student).items["text"]) == {*labels["text"], "new"} - set(held)


def test_a_student_is_not_tested_on_unlabelled_texts_that_get_labels_later(tmp_path):
    old, taught, fresh = ([f"{kind} {n}" for n in range(60)] for kind in ("old", "taught", "fresh"))
    votes_on(old).write_csv(path := tmp_path / "labels.csv")
    run = fit(path, tmp_path / "run")
    more = pl.DataFrame({"text": taught})
    student = distil(run, "scratch", texts=more, out=tmp_path / "student", epochs=1)
    before = scored(student)["text"]
    votes_on([*old, *taught, *fresh]).write_csv(path)
    assert set(test(student).predictions.table["text"]) == {*before, *fresh}


def test_a_teacher_pools_its_heads_as_its_bundle_would(trained):
    def n_targets():
        student = {"model": "Baseline", "data.teacher": trained}
        return len(np.unique(learnt_by(trained, student).targets[""]))

    assert n_targets() > 7
    validate(trained, out=trained / "val", settings={"model.pooling": "vote"})
    assert n_targets() <= 7  # the shares of six heads


def test_a_text_file_gives_every_line_and_a_file_without_texts_is_refused(tmp_path):
    (path := tmp_path / "more.txt").write_text("Hello, you fool\nWhat a nice day\n")
    assert read_unlabelled(path, []).rows() == [("Hello, you fool",), ("What a nice day",)]
    path.write_text("id\ttext\n1\tHello, you fool\n")  # as a spreadsheet saves a table
    assert read_unlabelled(path, []).rows() == [("Hello, you fool",)]
    (path := tmp_path / "more.csv").write_text("id,text\n1,\n2, \n")
    with pytest.raises(UserError, match="no unlabelled texts"):
        read_unlabelled(path, [])
