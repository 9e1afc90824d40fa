"""`distil`, the native readout, and the folder that stock transformers loads."""

import json

import numpy as np
import polars as pl
import pytest
from transformers import AutoTokenizer, RobertaTokenizer, pipeline

from marginal_abuse import UserError
from marginal_abuse.evaluation import Predictions
from marginal_abuse.evaluation.exposure import text_keys
from marginal_abuse.files import read_json
from marginal_abuse.serving import Scorer
from marginal_abuse.shipping import distil, export
from marginal_abuse.training import test, validate
from marginal_abuse.training.settings import Settings
from marginal_abuse.training.teaching import Teacher, read_unlabelled

TEXTS = ["you are bad", "a [SEP] b <s> c", "", "  nice day "]
OPTIONS = ["--model.readout=native", "--model.head_learning_rate=0.05"]


def stock(bundle, inputs):
    """What transformers alone makes of the folder, a column for each label."""
    classify = pipeline("text-classification", str(bundle / "transformers"), top_k=None)
    found = classify(inputs, truncation=True, batch_size=2)
    return pl.DataFrame([{one["label"]: one["score"] for one in row} for row in found])


def with_byte_tokenizer(folder):
    letters = ["<s>", "<pad>", "</s>", "<unk>", "<mask>", "Ġ", *"abcdefghijklmnopqrstuvwxyz<>[]"]
    for path in folder.glob("tokenizer*"):
        path.unlink()
    RobertaTokenizer({c: i for i, c in enumerate(letters)}, []).save_pretrained(folder)
    config = read_json(folder / "config.json") | {"pad_token_id": 1}
    (folder / "config.json").write_text(json.dumps(config))


@pytest.mark.parametrize("kind", ["bert", "roberta", "modernbert", "distilbert"])
def test_stock_transformers_gives_the_bundles_probabilities(
    cli, fit, stored, encoder_folder, tmp_path, kind
):
    spread = {"initializer_range": 0.5} | ({"hidden_dim": 24} if kind == "distilbert" else {})
    folder = encoder_folder(kind, **spread)
    if kind in ("roberta", "modernbert"):
        with_byte_tokenizer(folder)
    run = fit(tmp_path / "run", *OPTIONS, encoder=folder)
    result = cli("export", run, "--out", bundle := tmp_path / "bundle", "--transformers")
    assert result.status == 0, result.err

    texts = [*TEXTS, *stored(run)["text"][:8]]
    ours = Scorer.load(bundle, long_texts="truncate").probabilities(texts)
    found = stock(bundle, texts)
    assert found.columns == ["positive"]
    assert np.ptp(ours) > 5e-4
    np.testing.assert_allclose(found["positive"], ours, atol=1e-5)

    config = read_json(bundle / "transformers/config.json")
    assert config["architectures"][0].endswith("ForSequenceClassification")
    assert {"id2label", "label2id", "pad_token_id", "max_position_embeddings"} <= set(config)
    assert ("local_rope_theta" in config) == (kind == "modernbert")
    assert read_json(bundle / "transformers/tokenizer.json")["padding"] is None
    assert AutoTokenizer.from_pretrained(bundle / "transformers").model_max_length == 16


def test_questions_of_every_kind_with_context(cli, fit, stored, encoder_folder, tmp_path):
    data = ["--data.source.path=simulated:n_items=200,questions=3,context=1"]
    # Nearly constant scores would get a steep calibrator, which magnifies rounding errors.
    folder = encoder_folder("bert", initializer_range=0.5)
    run = fit(tmp_path / "run", *OPTIONS, *data, "--data.source.context=post", encoder=folder)
    bundle = export(run, tmp_path / "bundle", transformers=True).path
    words = stored(run)["text"][0].split()
    befores = [words[-1], "", " ".join(stored(run)["text"][:5])]  # the last is far too long
    ours = Scorer.load(bundle).table(words[:3], befores)
    assert ours["context_truncated"].to_list() == [False, False, True]
    pairs = zip(befores, words[:3], strict=True)
    found = stock(bundle, [{"text": before, "text_pair": text} for before, text in pairs])
    for label in found.columns:
        question, _, classes = label.partition(".")
        if "_over_" in label:
            one, first = (ours[f"{question}.p_{name}"] for name in classes.split("_over_"))
            np.testing.assert_allclose(found[label], one / (one + first), atol=1e-5)
        else:
            np.testing.assert_allclose(found[label], ours[f"{label}.probability"], atol=1e-5)
    assert len(found.columns) > 3


def test_classes_get_a_softmax(cli, fit, tmp_path):
    rows = [
        (item, rater, kind, f"{kind} text {item}")
        for item, kind in enumerate(["fine", "rude", "spam"] * 30)
        for rater in "ab"
    ]
    labels = pl.DataFrame(rows, ["item", "rater", "label", "text"], orient="row")
    labels.write_csv(path := tmp_path / "labels.csv")
    run = fit(tmp_path / "run", *OPTIONS, f"--data.source.path={path}")
    bundle = export(run, tmp_path / "bundle", transformers=True).path
    ours, found = (
        Scorer.load(bundle).table(["rude text", "spam"]),
        stock(bundle, ["rude text", "spam"]),
    )
    for name in ("fine", "rude", "spam"):
        np.testing.assert_allclose(found[name], ours[f"p_{name}"], atol=1e-5)


def test_what_cannot_be_standard_is_refused_with_the_way_there(cli, run, encoder_folder, tmp_path):
    result = cli("export", run, "--out", tmp_path / "bundle", "--transformers")
    assert (result.status, "marginal-abuse distil" in result.err) == (2, True)
    assert not (tmp_path / "bundle").exists()
    native = ["fit", "--data.source.path=simulated:n_items=200", "--model.readout=native"]
    assert "cannot go with `frozen`" in cli(*native, "--model.frozen=true").err
    decoder = f"--model.encoder={encoder_folder('gpt2')}"
    assert "with a bias" in cli(*native, decoder, f"--trainer.default_root_dir={tmp_path}/d").err


def test_the_native_readout_defaults_to_one_head():
    settings = Settings("fit", [], ["--model.readout", "native"])
    assert (type(settings.model).__name__, settings.datamodule.soft) == ("Baseline", True)


def test_a_student_learns_its_teacher_and_no_held_out_text(cli, fit, stored, tmp_path):
    teacher = fit(tmp_path / "teacher", method="shared_rater", steps=60)
    assert cli("evaluate", teacher).status == 0
    held = [*stored(teacher)["text"], *pl.read_parquet(teacher / "val/predictions.parquet")["text"]]
    new = [" ".join(text.split()[::-1]) + " too" for text in held]
    texts = [*new, *(f" {text.upper()}" for text in held), new[0], " "]
    pl.DataFrame({"id": range(len(texts)), "comment": texts}).write_csv(tmp_path / "more.csv")
    options = ["--encoder=scratch", "--texts", tmp_path / "more.csv", "--epochs=12"]
    result = cli("distil", teacher, *options, "--out", student := tmp_path / "student")
    assert result.status == 0, result.err
    assert f"Adding {len(new)} unlabelled texts." in result.err
    assert f"validation or test texts ({len(held)})" in result.err

    again = Settings("fit", [student / "config.yaml"]).datamodule.training_set
    assert set(new) <= set(again.texts())
    assert not set(text_keys(again.items)) & set(text_keys(pl.DataFrame({"text": held})))
    assert cli("export", teacher, "--out", tmp_path / "slow").status == 0
    taught = Scorer.load(tmp_path / "slow", long_texts="truncate")(again.texts())
    np.testing.assert_allclose(again.taught[""], taught, atol=1e-5)

    ours, theirs = stored(student), stored(teacher)
    assert ours["item"].equals(theirs["item"])
    assert np.corrcoef(ours["score"], theirs["score"])[0, 1] > 0.7
    assert cli("evaluate", student, "--against", teacher).status == 0
    assert cli("export", student, "--out", tmp_path / "fast", "--transformers").status == 0
    assert "already holds a run" in cli("distil", teacher, *options, "--out", student).err
    assert "needs a trained run" in cli("distil", tmp_path / "fast").err


def votes_on(texts, **columns):
    rows = pl.DataFrame({"item": texts, "text": texts, **columns}).with_row_index("label")
    return rows.with_columns(pl.col("label") % 2).join(
        pl.DataFrame({"rater": [*"ab"]}), how="cross"
    )


def test_held_out_texts_stay_unseen_in_any_context_and_after_they_leave_the_file(fit, tmp_path):
    labels = votes_on([f"text {n}" for n in range(100)], post=[f"post {n}" for n in range(100)])
    labels.write_csv(path := tmp_path / "labels.csv")
    run = fit(tmp_path / "run", f"--data.source.path={path}", "--data.source.context=post")
    held = [text for use in (validate, test) for text in use(run).predictions.table["text"]]
    labels.filter(~pl.col("text").is_in(held[::3])).write_csv(path)
    more = pl.DataFrame({"text": [*held, "new"], "post": ""})
    student = distil(run, "scratch", texts=more, out=tmp_path / "student", epochs=1)
    learnt = set(Settings("fit", [student.config]).datamodule.training_set.texts())
    assert learnt == {*labels["text"], "new"} - set(held)


def test_a_student_is_not_tested_on_unlabelled_texts_that_get_labels_later(fit, tmp_path):
    old, taught, fresh = ([f"{kind} {n}" for n in range(60)] for kind in ("old", "taught", "fresh"))
    votes_on(old).write_csv(path := tmp_path / "labels.csv")
    run = fit(tmp_path / "run", f"--data.source.path={path}")
    more = pl.DataFrame({"text": taught})
    student = distil(run, "scratch", texts=more, out=tmp_path / "student", epochs=1)
    before = Predictions.of_run(student, "test").table["text"]
    votes_on([*old, *taught, *fresh]).write_csv(path)
    assert set(test(student).predictions.table["text"]) == {*before, *fresh}


def test_a_teacher_pools_its_heads_as_its_bundle_would(run):
    assert Teacher(run).model.pool().kind == "mean"
    validate(run, settings={"model.pooling": "vote"})
    assert Teacher(run).model.pool().kind == "vote"


def test_a_text_file_gives_every_line_and_a_file_without_texts_is_refused(tmp_path):
    (path := tmp_path / "more.txt").write_text("Hello, you fool\nWhat a nice day\n")
    assert read_unlabelled(path, []).rows() == [("Hello, you fool",), ("What a nice day",)]
    path.write_text("id\ttext\n1\tHello, you fool\n")  # as a spreadsheet saves a table
    assert read_unlabelled(path, []).rows() == [("Hello, you fool",)]
    (path := tmp_path / "more.csv").write_text("id,text\n1,\n2, \n")
    with pytest.raises(UserError, match="no unlabelled texts"):
        read_unlabelled(path, [])
