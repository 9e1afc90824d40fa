import io
import json
import logging
from dataclasses import replace

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import approx_fprime
from scipy.special import expit
from sklearn.metrics import average_precision_score

from marginal_abuse.aggregation import Bayesian, LabelModel, aggregate, hard_labels
from marginal_abuse.data import load
from marginal_abuse.labelling import WithText
from marginal_abuse.labelling.graded_response import GradedResponseFitter
from marginal_abuse.labelling.with_text import TextAndVotes, fit_text_prior

WORDS = np.array([["kind", "warm"], ["rude", "curt"], ["vile", "foul"]])


def table(n_classes=2, n_votes=1, n_items=400, seed=0):
    """Simulated votes of which a quarter are guesses, on texts that hint at the truth."""
    random = np.random.default_rng(seed)
    truth = random.integers(n_classes, size=n_items)

    def noisy(size):
        guessed = random.integers(n_classes, size=(n_items, size))
        return np.where(random.random((n_items, size)) < 0.75, truth[:, None], guessed)

    words = WORDS[noisy(8), random.integers(2, size=(n_items, 8))]
    items = np.arange(n_items).repeat(n_votes)
    frame = {
        "item": items,
        "text": np.array([" ".join(row) for row in words])[items],
        "rater": random.random((n_items, 6)).argsort()[:, :n_votes].ravel(),
        "label": noisy(n_votes).ravel(),
    }
    return pl.DataFrame(frame), truth


def on_a_scale(weights, biases, n_items=3000, pull=1.5, spread=1.2):
    """Votes drawn from the scale's own model, and the guesses."""
    random = np.random.default_rng(0)
    known = random.normal(size=n_items)
    places = pull * known + spread * random.normal(size=n_items)
    votes = random.random((n_items, len(weights))) < expit(np.outer(places, weights) + biases)
    items, raters = np.indices(votes.shape).reshape(2, -1)
    frame = pl.DataFrame({"item": items, "rater": raters, "label": votes.ravel().astype(int)})
    return load(frame), np.c_[expit(-known), expit(known)]


@pytest.fixture(scope="module")
def fitted():
    votes = load(table(n_votes=2)[0])
    return votes, WithText("scratch").fit(votes)


@pytest.mark.parametrize("n_votes", [1, 2])
@pytest.mark.parametrize(("n_classes", "options"), [(2, []), (3, []), (3, ["--grades=[0,1,2]"])])
def test_the_text_mends_wrong_votes(cli, tmp_path, n_classes, options, n_votes):
    frame, truth = table(n_classes, n_votes)
    frame.write_csv(path := tmp_path / "votes.csv")
    text, votes, plain = (
        cli("aggregate", path, *options, *method)
        for method in (
            ["--method=with_text", "--settings.encoder=scratch"],
            ["--method=bayesian"],
            [],
        )
    )
    found, without, voted = (pl.read_csv(io.StringIO(one.out)) for one in (text, votes, plain))
    assert found.columns == without.columns
    assert (found["label"] == truth).mean() > (without["label"] == truth).mean()
    if n_votes == 1:
        assert f"overturns the vote on {(found['label'] != voted['label']).sum()} of" in text.err
        assert "overlap" not in text.err


@pytest.mark.parametrize("n_votes", [1, 3])
def test_shuffled_texts_give_the_votes_own_labels_and_an_alarm(n_votes):
    votes = load(table(n_votes=n_votes)[0])
    votes = votes.with_items(votes.items.with_columns(pl.col("text").shuffle(0)))
    result = aggregate(WithText("scratch"), votes)
    assert_allclose(result.probabilities, aggregate(Bayesian(), votes).probabilities)
    assert result.alarms[0].kind == "text"


def test_copies_of_a_text_do_not_vouch_for_each_other():
    random = np.random.default_rng(0)
    items = np.arange(400)
    texts, labels = [f"word{item // 8}" for item in items], random.integers(2, size=50).repeat(8)
    votes = load(pl.DataFrame({"item": items, "text": texts, "rater": items % 5, "label": labels}))
    assert WithText("scratch").fit(votes).trust == 0


def test_it_reads_the_context():
    frame, truth = table()
    votes = load(frame.with_columns(post="text", text=pl.lit("so it is")), context=["post"])
    assert (hard_labels(WithText("scratch").fit(votes).guesses(votes)) == truth).mean() > 0.9


def test_a_stored_model_labels_old_and_new_items(fitted):
    votes, model = fitted
    stored = LabelModel.from_state(json.loads(json.dumps(model.state())))
    assert_allclose(stored.predict_proba(votes), model.predict_proba(votes))
    frame, truth = table(seed=1)
    new = load(frame.with_columns(rater=pl.lit("newcomer")))
    assert (hard_labels(stored.guesses(new)) == truth).mean() > 0.9
    found = average_precision_score(truth, stored.predict_proba(new)[:, 1])
    assert found > average_precision_score(truth, new.positive_share()) + 0.1


def test_row_order_and_rater_names_change_nothing(fitted):
    votes, model = fitted
    frame = table(n_votes=2)[0].sample(fraction=1, shuffle=True, seed=0)
    other = load(frame.with_columns(rater=9 - pl.col("rater")))
    found = WithText("scratch").fit(other).predict_proba(other)
    assert_allclose(found, model.predict_proba(votes), atol=1e-4)


def test_gold_stays_and_blank_texts_are_counted(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("marginal_abuse"), "propagate", True)
    frame, truth = table()
    votes = load(frame.with_columns(text=pl.when(pl.col("item") >= 10).then("text")))
    result = aggregate(WithText("scratch", gold={"20": str(1 - truth[20])}), votes)
    assert result.probabilities[20, truth[20]] == 0
    assert (hard_labels(result.probabilities) == votes.majority())[:10].all()
    assert "10 of the items have no text" in caplog.text


def test_several_questions_are_labelled_each_by_itself(cli, tmp_path):
    frame, truth = table()
    kind = pl.when(pl.col("item") % 5 > 0).then(1 - pl.col("label"))
    frame.with_columns(kind=kind).rename({"label": "rude"}).write_csv(path := tmp_path / "v.csv")
    options = ["--label=[rude,kind]", "--method=with_text", "--settings.encoder=scratch"]
    result = cli("aggregate", path, *options, "--rater_table", tmp_path / "raters.csv")
    labels = pl.read_csv(io.StringIO(result.out))
    assert result.err.count("overturns the vote") == 2
    assert labels["kind.label"].null_count() == 80
    assert (labels["kind.label"] != pl.Series(truth)).mean() > (frame["label"] == truth).mean()
    assert pl.read_csv(tmp_path / "raters.csv")["rude.weight"].is_between(0.5, 1.5).all()


@pytest.mark.parametrize(
    ("columns", "setting", "status", "message"),
    [
        (["item", "rater", "label"], "n_iter=9", 2, "needs each item's text"),
        (["item", "rater", "label", "text"], "max_length=0", 2, "`max_length` must be"),
        (["item", "rater", "label", "text"], "n_iter=99", 0, "fewer than 20 distinct texts"),
    ],
)
def test_what_it_cannot_use_is_named(cli, tmp_path, columns, setting, status, message):
    table(n_items=12)[0].select(columns).write_csv(path := tmp_path / "votes.csv")
    result = cli("aggregate", path, "--method=with_text", f"--settings.{setting}")
    assert result.status == status
    assert message in result.err


def test_the_scale_recovers_the_model_that_made_the_votes():
    scale = GradedResponseFitter(*on_a_scale([1] * 5, [0] * 5)).fit(200)
    assert_allclose([scale.pull, scale.spread], [1.5, 1.2], atol=0.1)
    weights, biases = (
        GradedResponseFitter(*on_a_scale([1, 1, 1, 0], [0, 1, -1, 0])).fit(200).rater_terms.T
    )
    assert abs(weights[3]) < 0.1 < 0.9 < weights[:3].min()
    assert_allclose(biases[1:3] - biases[0], [1, -1], atol=0.2)


def test_the_scales_gradient_is_that_of_its_likelihood():
    votes = replace(load(table(3, 2, n_items=30)[0]), ordered=True)
    random = np.random.default_rng(0)
    fitter = GradedResponseFitter(votes, random.dirichlet([1, 1, 1], 30))
    point = random.normal(0, 0.5, 4 + 2 * votes.n_raters)
    slopes = approx_fprime(point, lambda at: fitter._log_likelihood(fitter._scale(at))[0])
    assert_allclose(fitter._log_likelihood(fitter._scale(point))[1], slopes, atol=1e-4)


def test_a_weak_text_does_not_let_one_class_swallow_the_other():
    votes, guesses = on_a_scale([1] * 3, [0.9] * 3, pull=0.3, spread=0.05)
    guesses = 0.85 * votes.class_shares().mean(axis=0) + 0.15 * guesses
    crowd = Bayesian().fit(votes)
    prior = fit_text_prior(votes, crowd, guesses, np.arange(votes.n_items), 200)
    model = TextAndVotes(crowd, *prior, reader={})
    model.guesses = lambda _: guesses
    assert 0 < model.trust < 0.5
    assert hard_labels(model.predict_proba(votes)).mean() < votes.majority().mean() + 0.05


def test_a_lone_vote_does_not_vouch_for_its_rater(fitted):
    _, model = fitted
    frame = table(n_votes=2)[0]
    lone = table(seed=1)[0].with_columns(item=pl.col("item") + 1000)
    alone = lone.with_columns(rater=pl.lit(9, pl.Int64), item=pl.col("item") + 1000)
    before, after = (
        model.rater_table(load(own)) for own in (frame, pl.concat([frame, lone, alone]))
    )
    rates = ["accuracy", "sensitivity", "specificity"]
    assert_allclose(after[rates][:-1], before[rates])
    assert after.filter(rater="9")[rates].row(0) == (None, None, None)


def test_fit_reports_the_overturned_votes_from_the_cache_too(cli, tmp_path):
    table()[0].write_csv(path := tmp_path / "votes.csv")
    command = ["fit", "--data.source.path", path, "--model.encoder=scratch", "--model.frozen=true"]
    command += ["--data.aggregator=with_text", "--data.aggregator.encoder=scratch"]
    for name in ("first", "second"):
        result = cli(*command, "--trainer.default_root_dir", tmp_path / name)
        assert result.err.count("overturns the vote") == 1
    assert "Reusing cached labels" in result.err
