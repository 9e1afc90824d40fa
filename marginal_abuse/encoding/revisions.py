"""Name a hub encoder by its commit, so that a change upstream changes no run or study.

`NAME@REVISION` asks for a branch, a tag or a commit. A name is *pinned* by adding `@COMMIT` to it
as the user gave it, so a pinned tag reads `NAME@v1@COMMIT`. The last revision counts.
"""

import os
from contextlib import suppress
from pathlib import Path

SCRATCH = "scratch"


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
