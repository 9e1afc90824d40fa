"""Character TF-IDF as an encoder, against scikit-learn's."""

import numpy as np
import torch
from scipy import sparse
from sklearn.feature_extraction.text import TfidfVectorizer

from marginal_abuse.data import Source, load_questions
from marginal_abuse.data.splits import cross_fit_splits
from marginal_abuse.encoding.composite import N_BUCKETS, NGrams
from marginal_abuse.encoding.encoder import load_pretrained


def test_it_reads_words_across_their_tokens_as_scikit_learn_does(votes, encoder_folder):
    _, tokenizer = load_pretrained(str(encoder_folder("bert")), "mean")  # a token for each letter
    votes = votes.with_columns(votes["text"].str.to_lowercase().str.replace_all("[^a-z]+", " "))
    questions = cross_fit_splits(
        load_questions(votes, split="none"), Source(split="none", test_fraction=0), 4
    )
    texts = questions.items["text"].to_list()
    tokens = tokenizer.encode(texts, 512)
    encoder = NGrams.spelt_by(tokenizer, 1)
    out_of_fold = encoder.fit(tokens, questions)[:, 0]

    inputs = tokens.inputs(np.arange(len(texts)), 0)
    buckets, weights = (part.numpy() for part in encoder.grams(*map(torch.from_numpy, inputs)))
    rows = np.arange(len(texts)).repeat(buckets.shape[1])
    ours = sparse.csr_array((weights.ravel(), (rows, buckets.ravel())), (len(texts), N_BUCKETS))
    reference = TfidfVectorizer(analyzer="char_wb", ngram_range=(2, 5), sublinear_tf=True)
    theirs = reference.fit_transform(f"[cls] {text} [sep]" for text in texts)
    np.testing.assert_allclose((ours @ ours.T).toarray(), (theirs @ theirs.T).toarray(), atol=0.03)

    shares = questions.first.positive_share()
    shipped = encoder.features(inputs)[:, 0]
    assert 0.4 < np.corrcoef(out_of_fold, shares)[0, 1] < np.corrcoef(shipped, shares)[0, 1] - 0.1
    alone = encoder.features(tokens.inputs(np.array([3]), 0))  # with no padding
    np.testing.assert_allclose(alone[0, 0], shipped[3], atol=1e-6)
