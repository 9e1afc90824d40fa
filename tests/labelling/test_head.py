import numpy as np
import pytest
from scipy.optimize import minimize
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import StandardScaler

from marginal_abuse.labelling.head import (
    _PENALTIES,
    Whitening,
    cross_fit,
    ridge_path,
    stratified_folds,
)
from marginal_abuse.tasks import Binary, Classes, Grades

THREE, FOUR = Classes(("a", "b", "c")), Grades(("0", "1", "2", "3"))


def fit_head(task, features, targets, *penalties):
    """The head under the last of the penalties, each solve starting from the one before."""
    return list(ridge_path(task, features, targets[None], penalties))[-1][0]


def problem(task, n_items=400, width=12, seed=0, signal=1.0):
    """Correlated features on unlike scales, and one to four votes an item."""
    rng = np.random.default_rng(seed)
    hidden = rng.normal(size=(n_items, width))
    features = hidden @ rng.normal(size=(width, width)) * rng.uniform(0.1, 9, width) + 3
    logits = signal * hidden[:, : task.n_scores] * 2 + np.linspace(1, -1, task.n_logits)
    return features, rng.multinomial(rng.integers(1, 5, n_items), task.link(logits)).astype(float)


@pytest.mark.parametrize("task", [Binary(), THREE])
@pytest.mark.parametrize("n_items", [10, 400])
def test_the_head_is_scikit_learns_logistic_regression(task, n_items):
    features, counts = problem(task, n_items)
    whitened = Whitening(features)(features)
    scaled = StandardScaler().fit_transform(features)
    rows, classes = np.nonzero(counts)
    reference = LogisticRegression(C=1 / 7, tol=1e-9, max_iter=5000)
    reference.fit(scaled[rows], classes, sample_weight=counts[rows, classes])
    cold = fit_head(task, whitened, counts, 7)
    warm = fit_head(task, whitened, counts, 900, 7)
    for head in (cold, warm):
        assert head(whitened) == pytest.approx(reference.predict_proba(scaled), abs=3e-3)


def test_grades_reach_the_optimum_that_a_plain_search_finds():
    features, counts = problem(FOUR, width=3)
    whitened = Whitening(features)(features)

    def probabilities(point):
        return FOUR.link((whitened @ point[:3])[:, None] + point[3:])

    def loss(point):
        return -(counts * np.log(probabilities(point).clip(1e-12))).sum() + point[:3] @ point[:3]

    best = minimize(loss, [0, 0, 0, 1, 0, -1]).x
    assert fit_head(FOUR, whitened, counts, 2)(whitened) == pytest.approx(
        probabilities(best), abs=2e-3
    )


@pytest.mark.parametrize("task", [Binary(), THREE, FOUR])
@pytest.mark.parametrize("n_items", [1, 2, 50])
def test_classes_that_nobody_chose_and_equal_texts_give_finite_answers(task, n_items):
    targets = np.eye(len(task.classes))[np.zeros(n_items, int)]
    for features in (problem(task, n_items)[0], np.ones((n_items, 4))):
        whitened = Whitening(features)(features)
        fitted = cross_fit(task, whitened, targets, np.arange(n_items))
        assert fitted.out_of_fold.sum(axis=1) == pytest.approx(1)
        assert (fitted.head(whitened)[:, 0] > 0.9).all()


def test_out_of_fold_is_the_head_that_never_saw_the_items_unit():
    features, counts = problem(THREE)
    whitened, units = Whitening(features)(features), np.arange(400) // 7 * 3
    fitted = cross_fit(THREE, whitened, counts, units)
    folds = stratified_folds(THREE, counts, units)
    assert all(len(set(folds[units == unit])) == 1 for unit in units)
    held = folds == 2
    # The chosen penalty is the one that gives the head on all of the items.
    penalty = min(
        _PENALTIES * whitened.shape[1],
        key=lambda p: abs(fit_head(THREE, whitened, counts, p).weights - fitted.head.weights).max(),
    )
    alone = fit_head(THREE, whitened[~held], counts[~held], penalty)
    assert fitted.out_of_fold[held] == pytest.approx(alone(whitened[held]), abs=3e-3)


def test_the_penalty_is_strong_when_the_features_say_nothing():
    fits = []
    for signal in (0, 1):
        features, counts = problem(Binary(), width=60, signal=signal)
        fits.append(cross_fit(Binary(), Whitening(features)(features), counts, np.arange(400)))
    assert fits[0].out_of_fold[:, 1].std() < 0.03 < 0.2 < fits[1].out_of_fold[:, 1].std()
