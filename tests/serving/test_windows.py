from itertools import pairwise

import tokenizers
from hypothesis import example, given
from hypothesis import strategies as st

from marginal_abuse.encoding.tokenizer import Tokenizer, read_windows, slide


@given(st.integers(0, 240), st.integers(1, 20))
def test_windows_are_full_overlap_and_cover_every_token(total, room):
    windows = list(slide(iter(range(total)), room))
    assert windows[0] == list(range(min(room, total)))
    assert {len(window) for window in windows} == {min(room, total)}
    assert {token for window in windows for token in window} == set(range(total))
    assert all(room // 4 <= len({*one} & {*other}) < room for one, other in pairwise(windows))


def test_a_huge_text_is_tokenised_in_pieces_with_the_same_result(monkeypatch):
    text = " ".join(f"word{n % 97}" + " " * (n % 3) for n in range(20_000))
    backend = tokenizers.ByteLevelBPETokenizer()
    backend.train_from_iterator([text[:5000]], vocab_size=400, show_progress=False)
    tokenizer = Tokenizer(
        {"tokenizer.json": backend.to_str().encode().decode("latin-1")}, [], [], 0
    )
    whole, split, seen = tokenizer.split([text])[0], Tokenizer.split, []
    monkeypatch.setattr(
        Tokenizer, "split", lambda self, texts: (seen.extend(texts), split(self, texts))[1]
    )
    windows = read_windows(tokenizer, [text], None, 100, truncate=False)
    assert [window.ids for window in windows] == list(slide(iter(whole), 100))
    (window,) = read_windows(tokenizer, [""], [text], 100, truncate=False)
    assert window.ids == whole[-100:]
    assert max(map(len, seen)) < len(text) / 4


class Characters(Tokenizer):
    def split(self, texts):
        return [[*map(ord, text), -1] for text in texts]  # -1 marks the end of a piece


def test_a_huge_text_is_cut_before_a_space_or_else_at_the_limit():
    pieces = ["a" * 30_000 + "\nb", "  " + "c" * (2**15 - 2), "c d\n"]
    (window,) = read_windows(Characters({}, [], [], 0), ["".join(pieces)], None, 10**5, False)
    assert window.ids == [token for piece in pieces for token in (*map(ord, piece), -1)]


class Numbers(Tokenizer):
    def split(self, texts):
        return [[int(word) for word in text.split()] for text in texts]


@given(st.integers(0, 40), st.integers(0, 60), st.integers(4, 24))
@example(30, 50, 19)
def test_a_text_starts_as_in_training_and_its_later_windows_carry_the_context(before, size, limit):
    tokenizer, room = Numbers({}, [1], [2], 0, [3]), limit - 3
    context, text = list(range(100, 100 + before)), list(range(200, 200 + size))
    texts, contexts = ([" ".join(map(str, tokens))] for tokens in (text, context))
    trained = tokenizer.encode(texts, limit, contexts)
    (only,) = read_windows(tokenizer, texts, contexts, limit, truncate=True)
    assert only == (
        0,
        trained.ids.tolist(),
        *trained.starts,
        *trained.truncated,
        *trained.context_cut,
        *trained.kinds,
    )
    first, *later = read_windows(tokenizer, texts, contexts, limit, truncate=False)
    assert (first.ids, first.truncated, bool(later)) == (only.ids, False, size > room)
    assert {token for w in (first, *later) for token in w.ids[w.start : -1]} == set(text)
    kept = context[before - min(before, room // 4) :]
    assert all((w.ids[: w.start], len(w.ids)) == ([1, *kept, 3], limit) for w in later)
