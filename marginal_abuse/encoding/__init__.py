"""Texts to feature vectors: what training and serving share. `tokenizer` needs no torch.

An encoder's name is a folder, `scratch`, one that `languages` resolves, or a hub name.
`NAME@REVISION` asks for a branch, a tag or a commit. A name is *pinned* by adding `@COMMIT` to it
as the user gave it, so a pinned tag reads `NAME@v1@COMMIT`. The last revision counts. A run pins
its encoder, so that a change upstream changes no run or study.
"""

import os
from contextlib import suppress
from pathlib import Path
from typing import Literal

Readout = Literal["mean", "first", "middle_and_last", "native", "ngrams"]
"""How a text's token vectors become one: the mean of the last layer's, the first token's, or the
means of the middle and last layers side by side. `native` is the architecture's own classification
head, up to its last layer. `ngrams`, which `build` sets, reads only the tokens' spelling."""

SCRATCH = "scratch"
"""The name of a tiny untrained BERT, for demos and tests."""

SMALL_ENCODER = "auto-small"
"""The encoder for work that should take minutes on a CPU: a MiniLM for the texts' languages."""


def chosen_threads() -> int:
    """Return the threads that `OMP_NUM_THREADS` asks for, or else the cores that we were given.

    Those are the physical cores, unless the process's affinity or its container's quota is lower.
    """
    from joblib import cpu_count

    asked = os.environ.get("OMP_NUM_THREADS", "")
    return int(asked if asked.isdecimal() else 0) or cpu_count(only_physical_cores=True)


def split_revision(name: str) -> tuple[str, str | None]:
    """Return (the hub name or folder, its revision or None). A folder's name may hold an `@`."""
    if "@" not in name or os.path.exists(name):  # noqa: PTH110 (Path's may raise)
        return name, None
    return name.partition("@")[0], name.rpartition("@")[2]


def pinned(name: str) -> str:
    """Return a hub name with the commit that it stands for now, or offline, in the hub's cache.

    A pinned name, a folder and `scratch` come back as they are. So does a name that the hub does
    not give, since loading it says why.
    """
    from huggingface_hub import hf_hub_download

    repository, revision = split_revision(name)
    if name != SCRATCH and not os.path.exists(repository):  # noqa: PTH110
        with suppress(Exception):  # its errors share no narrower base
            commit = Path(hf_hub_download(repository, "config.json", revision=revision)).parent.name
            if commit != revision:
                return f"{name}@{commit}"
    return name
