import krippendorff
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from marginal_abuse.audit import krippendorff_alpha


@given(seed=st.integers(0, 999), n_classes=st.integers(2, 5), missing=st.floats(0, 0.7))
def test_alpha_equals_the_krippendorff_package(from_matrix, honest_votes, seed, n_classes, missing):
    matrix, _ = honest_votes(60, 6, seed, shares=[1 / n_classes] * n_classes, slip=0.5)
    matrix[:, 1:][np.random.default_rng(seed).random((60, 5)) < missing] = -1
    expected = krippendorff.alpha(
        np.where(matrix < 0, np.nan, matrix).T, level_of_measurement="nominal"
    )
    votes = from_matrix(matrix, classes="abcde"[:n_classes])
    assert krippendorff_alpha(votes) == pytest.approx(expected, abs=1e-12)


@pytest.mark.parametrize("matrix", [[[0, -1], [-1, 1]], [[0, 0], [0, 0], [1, -1]]])
def test_alpha_is_undefined_without_pairs_or_without_variation(from_matrix, matrix):
    assert krippendorff_alpha(from_matrix(matrix)) is None
