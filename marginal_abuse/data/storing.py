"""Save votes that exist only in memory, for other processes and later commands to read."""

import os
from pathlib import Path
from typing import Any

import polars as pl

from marginal_abuse.data.loading import load_questions
from marginal_abuse.data.source import SIDE_FILES, Source
from marginal_abuse.files import write_json
from marginal_abuse.tables import write_table

READ_AS = "read_as.json"  # beside the saved votes: the settings that the frame was read with
_SPLITTING = ("time", "group", "val_fraction", "test_fraction", "split_seed")


def storable(data: Any, folder: Path, **fields: Any) -> Source:
    """A `Source` for anything that `load` takes. A frame is first saved under `folder`."""
    source = Source.of(data, **fields)
    if data is None or isinstance(data, Source | str | os.PathLike):
        return source
    questions = load_questions(data, **fields)
    keys = [name for name in ("item", "split") if name in questions.items.columns]
    answers, golds, asked = [], [], []
    for place, (name, votes) in enumerate(questions.votes.items()):
        # These names cannot clash with the items' own columns, as `rater` and `label` could.
        label, classes = f"vote_label_{place}" if name else "vote_label", pl.Series(votes.classes)
        raters = pl.Series("vote_rater", votes.raters).gather(votes.rater_index)
        labels = classes.gather(votes.label_index).alias(label)
        answers.append(votes.items[keys][votes.item_index].with_columns(raters, labels))
        asked.append({"name": name, "label": label, "grades": [*votes.classes] * votes.ordered})
        if votes.has_gold:
            known = votes.items.drop_nulls("gold")
            golds.append(known.select(*keys, classes.gather(known["gold"]).alias(name or "label")))
    path = (folder / "data" / questions.fingerprint[:12] / "labels.parquet").resolve()
    write_table(questions.items.join(pl.concat(answers, how="align"), keys), path)
    settings = {k: v for k, v in vars(source).items() if k not in SIDE_FILES}  # which may be frames
    write_json(path.with_name(READ_AS), settings)
    if golds:
        write_table(pl.concat(golds, how="align"), path.with_name("gold.parquet"))
    if (facts := questions.backgrounds) is not None:
        write_table(facts.rename({"rater": "vote_rater"}), path.with_name("backgrounds.parquet"))
    return Source.of(
        path,
        backgrounds=None if facts is None else path.with_name("backgrounds.parquet"),
        gold=path.with_name("gold.parquet") if golds else None,
        item="item",
        rater="vote_rater",
        text="text" if "text" in questions.items.columns else None,
        context=list(questions.first.context),
        suggestions="none" if source.suggestions == "none" else None,
        split=source.split and ("none" if source.split == "none" else "split"),
        **(
            {"questions": asked}
            if len(asked) > 1
            else {k: asked[0][k] for k in ("label", "grades")}
        ),
        **{name: getattr(source, name) for name in _SPLITTING},
    )
