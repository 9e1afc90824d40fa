"""The methods on classes, grades and several questions."""

from dataclasses import replace

import numpy as np
import polars as pl
import pytest
import torch
from torch.nn import functional

from marginal_abuse.data import Annotations, Questions, simulate
from marginal_abuse.encoding.encoder import make_scratch
from marginal_abuse.models import Baseline, MultiLabel, MultiTask, SharedRater
from marginal_abuse.models.checkpoint import Crowd, TrainingSpec
from marginal_abuse.models.links import log_probabilities
from marginal_abuse.tasks import Classes, Grades
from marginal_abuse.training import frozen
from marginal_abuse.training.batches import Batches, Split

METHODS = [Baseline, MultiLabel, MultiTask, SharedRater]
YES_NO = simulate(n_items=40, n_raters=7, votes_per_item=3, prevalence=0.4).annotations
DRAWN = np.random.default_rng(0).integers(0, 4, YES_NO.n_votes).astype(np.int32)
CLASSES = replace(YES_NO, classes=tuple("abcd"), label_index=DRAWN)
GRADES = replace(CLASSES, ordered=True)


def build(method, votes, features=None, **settings):
    """A model with weights that differ between heads, and the batches of these votes."""
    torch.manual_seed(0)
    split, model = Split.of(Questions.of(votes)), method(**settings)
    encoder, tokenizer = make_scratch(split.items["text"].to_list(), "mean")
    encoder.width = encoder.width if features is None else features.shape[1]
    crowds = {name: Crowd.of(each) for name, each in split.questions.votes.items()}
    model.build(TrainingSpec(crowds, tokenizer, {}, {}), encoder)
    tokens = tokenizer.encode(split.items["text"].to_list(), 32)
    return model.eval(), Batches(split, tokens, model.spec, len(split.items), features=features)


def shaken(model):
    generator = torch.Generator().manual_seed(1)
    for name, parameter in model.named_parameters():
        if not name.startswith("encoder."):
            parameter.data += 0.3 * torch.randn(parameter.shape, generator=generator)
    return model


@pytest.mark.parametrize("ordered", [False, True])
@pytest.mark.parametrize("method", METHODS)
def test_two_classes_give_the_binary_loss_and_scores(method, ordered):
    found = []
    for votes in (YES_NO, replace(YES_NO, classes=("no", "yes"), ordered=ordered)):
        model, batches = build(method, votes)
        batch = batches[np.arange(40)]
        with torch.no_grad():
            scores = shaken(model).task.expand(model.predict_step(batch, 0)["score"])
        found.append((model.training_step(batch, 0), scores, type(model.task).__name__))
    (binary_loss, binary_scores, _), (loss, scores, kind) = found
    assert kind == ("Grades" if ordered else "Classes")
    torch.testing.assert_close(loss, binary_loss)
    np.testing.assert_allclose(scores, binary_scores, atol=1e-12)


@pytest.mark.parametrize("task", [Classes(tuple("abcd")), Grades(tuple("abcd"))])
def test_the_loss_uses_the_link_that_scores_use(task):
    logits = (torch.randn(50, 3, dtype=torch.float64) * 4).sort(descending=True).values
    np.testing.assert_allclose(log_probabilities(task, logits).exp(), task.link(logits.numpy()))
    assert log_probabilities(task, torch.tensor([90.0, 89.0, 80.0])).isfinite().all()


def test_rater_heads_on_classes_give_torchs_cross_entropy():
    model, batches = build(MultiTask, CLASSES)
    batch, features = batches[np.arange(40)], torch.randn(40, 64)
    head = shaken(model).head
    full = torch.cat(
        [head.negative(features)[..., None], head.positive(features).view(40, 7, 3)], 2
    )
    cast = full[batch.vote_item, batch.vote_rater]
    expected = functional.cross_entropy(cast, batch.vote_label.long())
    torch.testing.assert_close(model.loss(model.head_logits(features), batch), expected)


@pytest.mark.parametrize("method", METHODS)
def test_a_skipped_question_has_no_gradient_and_the_loss_is_the_mean(method):
    votes = {"flag": YES_NO, "kind": CLASSES, "level": GRADES.select_items(np.arange(40) < 25)}
    model, batches = build(method, votes)
    batch = batches[np.arange(40)]
    logits = [own.detach().requires_grad_() for own in shaken(model).all_logits(batch)]
    each = zip(model.members, logits, batch.questions, strict=True)
    loss = sum(member.loss(own, answers) for member, own, answers in each) / 3
    torch.testing.assert_close(model.training_step(batch, 0), loss)
    loss.backward()
    assert [int(own.grad.any(1).sum()) for own in logits] == [40, 40, 25]
    assert (logits[2].view(40, -1, 3).diff() < 0).all()


def test_the_graded_head_recovers_each_raters_cut_points():
    """Six simulated raters grade every item, whose severity is a function of its features."""
    random, n_items = np.random.default_rng(0), 2400
    cuts = np.array([-1.5, 0, 1.5]) * random.uniform(0.5, 1.5, (6, 1)) + random.normal(
        0, 0.8, (6, 1)
    )
    features = random.normal(size=(n_items, 4)).astype(np.float32)
    felt = 2 * features[:, :1] + random.logistic(size=(n_items, 6))
    votes = Annotations.build(
        pl.DataFrame({"item": [*map(str, range(n_items))], "text": "simulated"}),
        [*"uvwxyz"],
        [*"0123"],
        *np.divmod(np.arange(n_items * 6), 6),
        (felt[..., None] > cuts).sum(2).ravel(),
    )
    votes, early = replace(votes, ordered=True), np.arange(n_items) < 2000
    model, training = build(SharedRater, votes.select_items(early), features[early], frozen=True)
    held_out = Split.of(votes.select_items(~early))
    tokens = model.tokenizer.encode(held_out.items["text"].to_list(), 8)
    frozen.solve(model, training, Batches(held_out, tokens, model.spec, 32, 1, features[~early]))
    with torch.no_grad():  # at severity 0, each logit is minus a cut-point
        found = -model.head_logits(torch.zeros(1, 4)).view(6, 3).numpy()
    assert np.abs(cuts - cuts.mean(0)).mean() > 0.4
    np.testing.assert_allclose(found, cuts, atol=0.25)
