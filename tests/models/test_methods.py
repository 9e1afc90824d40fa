import numpy as np
import pytest
import torch
from sklearn.metrics import average_precision_score, roc_auc_score
from torch.nn import functional

from marginal_abuse.data import simulate
from marginal_abuse.encoding.encoder import make_scratch
from marginal_abuse.errors import UserError
from marginal_abuse.models import Baseline, DoubleLoss, MultiLabel, MultiTask, SharedRater
from marginal_abuse.models.batch import check_scores, ranking_metrics
from marginal_abuse.models.checkpoint import Crowd, TrainingSpec
from marginal_abuse.tasks import Binary
from marginal_abuse.tasks.pooling import Pooling
from marginal_abuse.training.batches import Batches, Split

VOTES = simulate(n_items=40, n_raters=7, votes_per_item=3, prevalence=0.4).annotations


def build(method, votes=VOTES, targets=None, **settings):
    """A model, ready to use, and a batch of all the items."""
    torch.manual_seed(0)
    split, model = (
        Split.of(votes, targets=None if targets is None else {"": targets}),
        method(**settings),
    )
    encoder, tokenizer = make_scratch(split.items["text"].to_list(), "mean")
    crowds = {name: Crowd.of(each) for name, each in split.questions.votes.items()}
    model.build(TrainingSpec(crowds, tokenizer, {}, {}), encoder)
    batches = Batches(
        split, tokenizer.encode(split.items["text"].to_list(), 32), model.spec, votes.n_items
    )
    return model.eval(), batches[np.arange(votes.n_items)], batches


def ranked(scores, labels):
    outputs = {"score": scores, "majority": labels, "answered": np.ones(len(labels), bool)}
    return ranking_metrics([(Binary(), outputs)])


def test_hard_targets_give_bce_and_soft_ones_kl():
    logits = torch.randn(40, 1) * 3
    model, batch, _ = build(Baseline)
    expected = functional.binary_cross_entropy(logits[:, 0].sigmoid(), batch.majority)
    torch.testing.assert_close(model.loss(logits, batch), expected, rtol=1e-4, atol=0)
    model, batch, _ = build(Baseline, targets=VOTES.positive_share())
    assert {0, 1} < set(batch.target.tolist())
    predicted = functional.logsigmoid(torch.cat([-logits, logits], 1))
    target = torch.stack([1 - batch.target, batch.target], 1)
    expected = functional.kl_div(predicted, target, reduction="batchmean")
    torch.testing.assert_close(model.loss(logits, batch), expected, rtol=1e-4, atol=0)


def test_only_cast_votes_have_a_loss_or_a_gradient():
    model, batch, batches = build(MultiLabel)
    logits = torch.randn(40, 7, requires_grad=True)
    dense = torch.full((40, 7), torch.nan)
    dense[VOTES.item_index.tolist(), VOTES.rater_index.tolist()] = torch.tensor(
        VOTES.label_index
    ).float()
    cast = ~dense.isnan()
    loss = model.loss(logits, batch)
    loss.backward()
    torch.testing.assert_close(
        loss, functional.binary_cross_entropy_with_logits(logits[cast], dense[cast])
    )
    assert torch.equal(logits.grad != 0, cast)
    assert model.loss(logits[:1], batches[np.array([], dtype=int)]) == 0


def test_multi_task_is_a_two_way_softmax_for_each_rater():
    model, batch, _ = build(MultiTask)
    torch.nn.init.normal_(model.head.negative.weight)
    features = torch.randn(40, 64)
    pairs = torch.stack([model.head.negative(features), model.head.positive(features)], -1)
    expected = functional.cross_entropy(
        pairs[batch.vote_item, batch.vote_rater], batch.vote_label.long()
    )
    torch.testing.assert_close(model.loss(model.head(features), batch), expected)


@pytest.mark.parametrize(
    ("plain", "heads"), [(MultiLabel, "multi_label"), (MultiTask, "multi_task")]
)
def test_double_loss_at_beta_zero_has_the_plain_models_gradients(plain, heads):
    def gradients(method, **settings):
        model, batch, _ = build(method, **settings)
        model.training_step(batch, 0).backward()
        return {name: p.grad for name, p in model.named_parameters() if "dense_" not in name}

    expected = gradients(plain)
    torch.testing.assert_close(gradients(DoubleLoss, heads=heads, beta=0), expected, rtol=0, atol=0)
    with pytest.raises(AssertionError):
        torch.testing.assert_close(gradients(DoubleLoss, heads=heads, beta=1), expected)


@pytest.mark.parametrize(("n_raters", "rank"), [(6, 2), (8000, 0)])
def test_shared_rater_learns_who_is_strict_with_few_raters_or_many(n_raters, rank):
    votes = simulate(n_items=n_raters // 2 + 200, n_raters=n_raters, prevalence=0.3).annotations
    model, _, batches = build(SharedRater, votes, rank=rank)
    strict = int(votes.votes_per_rater().argmax())
    rows = np.unique(votes.item_index[votes.rater_index == strict])[:100]
    batch = batches[rows]
    batch = batch._replace(vote_label=batch.vote_label.masked_fill(batch.vote_rater == strict, 1))
    optimizer = torch.optim.Adam(model.head.parameters(recurse=False), 0.1)
    features = torch.zeros(len(rows), 64)
    for _ in range(40):
        optimizer.zero_grad()
        model.loss(model.head(features), batch).backward()
        optimizer.step()
    assert model.head(features)[0].argmax() == strict


def test_shared_rater_pools_by_share_of_votes_and_averages_for_strangers():
    model, batch, _ = build(SharedRater)
    logits = np.random.default_rng(0).normal(size=(40, 7)).astype(np.float32)
    outputs = model.describe(logits, batch._replace(vote_rater=torch.full((120,), -1)))
    expected = 1 / (1 + np.exp(-logits)) @ VOTES.votes_per_rater() / VOTES.n_votes
    np.testing.assert_allclose(outputs["score"], expected, atol=1e-6)
    np.testing.assert_allclose(outputs["vote_scores"], expected[VOTES.item_index], atol=1e-6)


@pytest.mark.parametrize(("centre", "spread"), [(0.5, 0.1), (20, 1), (-30, 1), (0, 0)])
def test_metrics_equal_scikit_learns_on_small_saturated_and_tied_logits(centre, spread):
    random = np.random.default_rng(0)
    labels = random.integers(0, 2, 300)
    logits = (centre + spread * (labels + random.normal(size=300)).round(1)).astype(np.float32)
    metrics = ranked(Pooling()(logits[:, None]), labels)
    assert metrics["roc_auc"] == pytest.approx(roc_auc_score(labels, logits), abs=1e-6)
    assert metrics["pr_auc"] == pytest.approx(average_precision_score(labels, logits), abs=1e-6)


def test_one_class_has_no_metrics_and_nan_scores_are_refused():
    assert ranked(np.array([0.1, 0.9]), np.zeros(2)) == {}
    with pytest.raises(UserError, match="1 of 2 scores"):
        check_scores({"score": Pooling("vote")(np.array([[np.nan], [1.0]]))})
