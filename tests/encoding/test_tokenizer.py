import logging
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, strategies
from transformers import AutoTokenizer, BertweetTokenizer, ByT5Tokenizer, PhobertTokenizer

from marginal_abuse.encoding.tokenizer import Tokenizer, Tokens, Window, warn_of_unreadable_texts
from marginal_abuse.errors import UserError


def merging(folder, kind=BertweetTokenizer):
    """Its ids: the special tokens 0 to 3, `the` 4, and the letters 5 to 7."""
    (folder / "vocab.txt").write_text("the 9\nt@@ 9\nh@@ 9\ne 9\n")
    (folder / "bpe.codes").write_text("t h 90\nth e</w> 80\n")
    return kind(str(folder / "vocab.txt"), str(folder / "bpe.codes"))


@pytest.mark.parametrize("kind", [BertweetTokenizer, PhobertTokenizer])
def test_merges_survive_even_a_folder_that_transformers_saved(tmp_path, kind):
    source = merging(tmp_path, kind)
    source.save_pretrained(tmp_path / "saved")
    for given_source in (source, AutoTokenizer.from_pretrained(tmp_path / "saved")):
        assert Tokenizer.from_transformers(given_source).split(["the"]) == [[4]]


def test_a_model_that_was_trained_on_letters_goes_on_getting_them(tmp_path):
    tokenizer = Tokenizer.from_transformers(merging(tmp_path))
    stored = replace(tokenizer, files={**tokenizer.files, "bpe.codes": "t h\nth e</w>\n"})
    assert stored.split(["the"]) == [[5, 6, 7]]
    assert stored.fingerprint != tokenizer.fingerprint


def test_a_copy_that_differs_from_its_source_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("marginal_abuse.encoding.tokenizer._restore_merges", lambda source: "")
    with pytest.raises(UserError, match="other tokens after it is saved"):
        Tokenizer.from_transformers(merging(tmp_path))


@given(strategies.lists(strategies.integers(1, 30), min_size=1), strategies.integers(1, 16))
def test_padding_rounds_up_to_a_multiple_but_not_past_the_limit(lengths, multiple):
    tokens = Tokens.of(Window(0, [7] * n, 0, False, False, 0) for n in lengths)
    ids, mask = tokens.inputs(np.arange(len(lengths)), 1, multiple, 30)
    fitting = [n for n in range(max(lengths), 31) if n % multiple == 0 or n == 30]
    assert ids.shape[1] == fitting[0]
    assert mask.sum(1).tolist() == lengths
    assert (ids == np.where(mask, 7, 1)).all()


@pytest.mark.parametrize(
    ("texts", "warning"),
    [
        (["a b", "a b", "c 🙄 d"], None),
        (["", "a", " "], "2 are empty"),
        (["один два a", "a"], "1 are mostly unknown"),
        (["well played 🤡", "well played 🌸", "a"], "2 hold an unknown token and look the same"),
    ],
)
def test_texts_that_cannot_be_told_apart_get_a_warning(encoder_folder, monkeypatch, texts, warning):
    said = []
    monkeypatch.setattr("marginal_abuse.encoding.tokenizer.logger.warning", said.append)
    tokenizer = Tokenizer.from_transformers(AutoTokenizer.from_pretrained(encoder_folder("bert")))
    warn_of_unreadable_texts(tokenizer, tokenizer.encode(texts, 30), "training")
    assert [warning in line for line in said] == ([True] if warning else [])


def test_a_tokenizer_written_in_python_has_an_unknown_token():
    assert Tokenizer.from_transformers(ByT5Tokenizer()).unknown_id == 2


def test_a_pair_is_the_librarys_and_the_context_is_cut_first(encoder_folder):
    source = AutoTokenizer.from_pretrained(encoder_folder("bert"))
    tokenizer, rows = Tokenizer.from_transformers(source), np.arange(3)
    texts, contexts = ["x y", "x y z w", "q r s t u v w x"], ["a b", "a b c d e", "a"]
    tokens = tokenizer.encode(texts, 9, contexts)
    expected = source(["a b", "d e", ""], ["x y", "x y z w", "q r s t u v"], padding=True)
    ids, mask, types = tokens.inputs(rows, tokenizer.pad_id)
    assert ids.tolist() == expected["input_ids"]
    assert (types * mask).tolist() == expected["token_type_ids"]
    assert tokens.truncated.tolist() == [False, False, True]
    assert tokens.context_cut.tolist() == [False, True, True]
    assert len(tokenizer.encode(texts, 9).inputs(rows, tokenizer.pad_id)) == 2


def test_empty_replies_are_noticed_behind_their_context(encoder_folder, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("marginal_abuse"), "propagate", True)
    tokenizer = Tokenizer.from_transformers(AutoTokenizer.from_pretrained(encoder_folder("bert")))
    warn_of_unreadable_texts(tokenizer, tokenizer.encode(["", "a", "1"], 20, ["b c d"] * 3), "val")
    assert "1 are empty and 1 are mostly unknown" in caplog.text
