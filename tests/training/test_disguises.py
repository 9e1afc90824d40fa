"""A model reads a text in one way, in training, in its predictions and as a bundle."""

from dataclasses import replace

import numpy as np
import polars as pl
import pytest

from marginal_abuse import training
from marginal_abuse.data import simulate
from marginal_abuse.evaluation import Predictions, compute_metrics
from marginal_abuse.evaluation.disguises import DISGUISES
from marginal_abuse.serving import Scorer
from marginal_abuse.tasks import Binary, Classes
from marginal_abuse.tasks.windows import EMPTY, MANY, PART, WHOLE, WindowScores

ABUSE = "you are such a stupid idiot!"
HARMLESS = "we looked it up last night."


def raw(scorer, *texts):
    return scorer.predict(pl.DataFrame({"text": texts}))["score"].to_numpy()


def odds(p):
    return p / (1 - p)


def test_a_run_and_its_bundle_see_through_disguises(cli, trained, tmp_path):
    assert cli("export", trained, "--out", tmp_path / "bundle", "--no_onnx").status == 0
    texts = [DISGUISES[name](ABUSE) for name in ("full-width", "bold", "look-alikes", "dotted")]
    for path in (trained, tmp_path / "bundle"):
        scores = raw(Scorer.load(path), ABUSE, *texts)
        np.testing.assert_allclose(scores, scores[0], atol=1e-6)


def test_a_text_scores_as_its_whole_or_its_worst_sentence(cli, fit_args, tmp_path):
    flags = ["--data.sentences=false", "--data.normalise=false"]
    assert cli(*fit_args(tmp_path, "majority", *flags)).status == 0
    plain = Scorer.load(tmp_path)
    tokenizer = replace(plain.bundle.tokenizer, normalising=1, sentences=True)
    defended = Scorer(replace(plain.bundle, tokenizer=tokenizer))
    texts = [ABUSE, HARMLESS, f"{HARMLESS} {ABUSE} {HARMLESS}", "", DISGUISES["bold"](ABUSE)]
    abuse, harmless, whole, empty, bold = odds(raw(plain, *texts))
    expected = [abuse, harmless, max(whole, 0.75 * abuse, 0.75 * harmless), empty / 1000, abuse]
    np.testing.assert_allclose(odds(raw(defended, *texts)), expected, rtol=1e-4)
    assert abs(bold / abuse - 1) > 1e-3
    assert defended.predict(pl.DataFrame({"text": texts}))["n_windows"].to_list() == [1] * 5


def test_the_whole_of_nine_sentences_counts_half(tmp_path):
    run = training.fit("simulated:n_items=60", out=tmp_path / "run", encoder="scratch", score=[])
    defended = Scorer.load(run.best)
    tokenizer = replace(defended.bundle.tokenizer, sentences=False)
    plain = Scorer(replace(defended.bundle, tokenizer=tokenizer))
    sentences = [f"It is day {k}." for k in range(9)]
    for n, kind, weight in (8, WHOLE, 1), (9, MANY, 0.5):
        text = " ".join(sentences[:n])
        assert defended.bundle.tokenizer.encode([text], 128).kinds.tolist() == [kind] + n * [PART]
        expected = odds(raw(plain, text, *sentences[:n])) * [weight, *n * [0.75]]
        np.testing.assert_allclose(odds(raw(defended, text)), expected.max(), rtol=1e-4)


def test_windows_count_by_their_kind():
    owners, kinds = np.array([0, 0, 0, 1, 1, 2]), np.array([WHOLE, PART, PART, WHOLE, PART, EMPTY])
    yes = np.array([0.2, 0.1, 0.8, 0.6, 0.65, 0.5])
    windows = WindowScores(Binary(), Binary().expand(yes), owners, kinds)
    assert windows.best.tolist() == [2, 3, 5]
    np.testing.assert_allclose(windows.decision_scores()["score"], [0.75, 0.6, 1 / 1001])
    many = WindowScores(Binary(), Binary().expand(yes[3:4]), np.array([0]), np.array([MANY]))
    np.testing.assert_allclose(many.decision_scores()["score"], [3 / 7])
    again = WindowScores.from_lists(Binary(), windows.by_text())
    np.testing.assert_array_equal(again.distribution, windows.distribution)
    topics = WindowScores(Classes(("a", "b"), presumed="a"), windows.probabilities, owners, kinds)
    np.testing.assert_allclose(topics.decision_scores()["is_b.score"], [0.2, 0.6, 0.5])


def buried(n_items, seed):
    """Return a table of votes on texts that each begin with four harmless ones."""
    crowd = simulate(n_items=n_items, prevalence=0.3, seed=seed).annotations
    texts = crowd.items["text"].str.replace_all("[.!?]", "").to_numpy()
    harmless = texts[crowd.class_shares()[:, 0] == 1]
    random = np.random.default_rng(seed)
    long = [" ".join([*random.choice(harmless, 4), text]) for text in texts]
    items = crowd.items.select("item", text=pl.Series(long))
    return items[crowd.item_index].with_columns(rater=crowd.voters(), label=crowd.label_index)


@pytest.mark.parametrize(("frozen", "n_items", "least"), [(False, 500, 0.85), (True, 1500, 0.7)])
def test_abuse_past_the_length_limit_is_learnt(tmp_path, frozen, n_items, least):
    settings = {"model.max_length": 40, "model.frozen": frozen}
    settings |= {"trainer.enable_progress_bar": False}
    run = training.fit(
        buried(n_items, 0),
        out=tmp_path / "run",
        encoder="scratch",
        score=["test"],
        settings=settings,
    )
    predictions = Predictions.load(run.predictions("test"))
    assert predictions.table["long_text"].all()
    assert predictions.labels.mean() < 0.4
    assert compute_metrics(predictions)["pr_auc"] > least
    served = raw(Scorer.load(run.best), *predictions.table["text"])
    np.testing.assert_allclose(served, predictions.scores, atol=1e-4)
