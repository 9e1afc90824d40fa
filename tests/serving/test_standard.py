"""The native readout, and the folder that stock transformers loads."""

import json

import numpy as np
import polars as pl
import pytest
from transformers import AutoTokenizer, RobertaTokenizer, pipeline

from marginal_abuse.files import read_json
from marginal_abuse.serving import Scorer
from marginal_abuse.shipping import export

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
    assert config["num_labels"] == 1  # this and the next are for text-embeddings-inference
    assert read_json(bundle / "transformers/sentence_bert_config.json") == {"max_seq_length": 16}
    (usual := tmp_path / "usual").touch()
    assert {path.stat().st_mode for path in bundle.rglob("*.*")} == {usual.stat().st_mode}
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
    assert read_json(bundle / "transformers/config.json")["num_labels"] == len(found.columns) > 3
    readme = (bundle / "transformers/README.md").read_text()
    listed = json.loads(readme.split("```json")[1].split("```")[0])
    thresholds = Scorer.load(bundle).thresholds
    assert listed == {name: thresholds[name] for name in found.columns if "_over_" not in name}
    assert all(words in readme for words in ("text_pair", "A_over_B", "raw_scores"))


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
