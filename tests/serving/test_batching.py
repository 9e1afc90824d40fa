import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import expit, softmax

from marginal_abuse.encoding.features import Batching
from marginal_abuse.serving.bundle import Head
from marginal_abuse.tasks import Binary, Classes, Grades
from marginal_abuse.tasks.pooling import Pooling


@given(st.lists(st.integers(1, 200), max_size=60), st.integers(1, 9))
def test_each_row_is_in_one_pass_that_keeps_the_limits(lengths, rows):
    lengths = np.array(lengths, dtype=np.int64)
    passes = list(Batching(rows, tokens=150, padding=20).split(lengths))
    assert sorted(row for own in passes for row in own) == list(range(len(lengths)))
    for own in (lengths[own] for own in passes if len(own) > 1):
        assert len(own) <= rows
        assert len(own) * own.max() <= min(150, own.sum() + 20)


def test_rows_of_like_length_share_a_pass_and_a_gpu_takes_full_batches(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    lengths = np.array([20, 250, 21, 20, 100, 95, 250])
    passes = [own.tolist() for own in Batching.on("cpu", 32, 384).split(lengths)]
    assert passes == [[1], [6], [4, 5], [2, 0, 3]]
    assert [*map(len, Batching.on("cuda:1", 4, 384).split(lengths))] == [4, 3]


@pytest.mark.parametrize("kind", ["mean", "vote"])
@pytest.mark.parametrize("task", [Binary(), Classes(tuple("abc")), Grades(tuple("abc"))], ids=str)
def test_thousands_of_rater_heads_are_pooled_as_by_scipy(task, kind):
    random, n_heads = np.random.default_rng(0), 3000
    weight = np.repeat(random.normal(size=(n_heads, 4)), task.n_logits, axis=0)
    bias = -np.sort(random.normal(size=(n_heads, task.n_logits))).ravel()
    features, weights = random.normal(size=(400, 4)), random.random(n_heads)
    features[0] *= 1000  # past what an exponential holds
    logits = (features @ weight.T + bias).reshape(400, n_heads, -1)
    if task.kind == "classes":
        each = softmax(np.insert(logits, 0, 0, axis=2), axis=2)
        votes = each.argmax(2)
    else:
        each, votes = -np.diff(expit(logits), prepend=1, append=0), (logits > 0).sum(2)
    each = each if kind == "mean" else np.eye(len(task.classes))[votes]
    head = Head(weight, bias, Pooling(kind, weights, task=task))
    expected = np.average(each, axis=1, weights=weights)
    np.testing.assert_allclose(head.probabilities(features), expected, atol=1e-12)
