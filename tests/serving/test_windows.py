from itertools import pairwise

import tokenizers
from hypothesis import given
from hypothesis import strategies as st

from marginal_abuse.encoding.tokenizer import Tokenizer
from marginal_abuse.serving.windows import slide, text_windows


@given(st.lists(st.integers(0, 40), min_size=1, max_size=6), st.integers(1, 20))
def test_windows_are_full_overlap_and_cover_every_token(sizes, room):
    tokens = iter(range(total := sum(sizes)))
    windows = list(slide(([next(tokens) for _ in range(size)] for size in sizes), room))
    assert windows == list(slide([list(range(total))], room))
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
    assert [list(w) for w in text_windows(tokenizer, [text], 100)] == [list(slide([whole], 100))]
    assert max(map(len, seen)) < len(text) / 4
