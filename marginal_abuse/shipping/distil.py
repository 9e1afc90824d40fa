"""Teach a standard classifier to give a run's scores."""

import hashlib
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from marginal_abuse.encoding import SMALL_ENCODER
from marginal_abuse.errors import UserError, listed
from marginal_abuse.runs import RunFolder
from marginal_abuse.tables import write_parquet


def distil(
    run: str | os.PathLike[str],
    encoder: str = SMALL_ENCODER,
    *,
    texts: Any = None,
    out: str | os.PathLike[str] | None = None,
    epochs: int | None = None,
    seed: int | None = None,
    resume: bool = False,
    configs: Iterable[str | Path] = (),
    settings: Mapping[str, Any] | None = None,
    **reading: Any,
) -> RunFolder:
    """Train a stock classifier on a run's scores, and return the new run, validated and tested.

    It has the teacher's labels and splits, and learns from no validation or test text.

    Args:
        run: The teacher's run folder.
        encoder: The student's encoder: a Hugging Face name or folder.
        texts: A file or frame of unlabelled texts to learn from, beside the training texts.
        out: The new run folder; by default a new one under runs/.
        epochs: Passes over the texts; by default 3, or more for a small data set.
        seed: The run's seed; 0 by default.
        resume: Whether to go on from the folder's last.ckpt, if it has one.
        configs: Config files of `fit`, such as configs/trainer/gpu.yaml.
        settings: Any other setting of `fit`, such as `{"model.learning_rate": 5e-5}`.
        **reading: How to read `texts`: the fields `text`, `format` and `encoding` of `Source`.
    """
    from marginal_abuse.models.checkpoint import DATA_SETTINGS, KEY, read_checkpoint
    from marginal_abuse.presets import locate, preset
    from marginal_abuse.training.fitting import train
    from marginal_abuse.training.settings import Layer, Settings
    from marginal_abuse.training.teaching import read_unlabelled
    from marginal_abuse.training.testing import ONE_DEVICE
    from marginal_abuse.training.warm_start import checkpoint_in

    teacher = checkpoint_in(run, "`distil` needs a trained run")
    student = RunFolder(Path(out)) if out else RunFolder.new()
    if epochs is not None and epochs < 1:
        raise UserError(f"`epochs` must be at least 1, not {epochs}.")
    if reading and texts is None:
        raise UserError(f"{listed(reading)} says how to read --texts, which was not given.")
    if student.best.is_file() and not resume:
        raise UserError(f"{student} already holds a run. Choose another --out, or pass --resume.")
    stored = read_checkpoint(teacher)
    data, context = stored[DATA_SETTINGS], stored[KEY]["context"]
    usual = {
        "data": {"source": data["source"], "fold": data.get("fold")},
        "model.readout": "native",
        "model.max_length": stored["hyper_parameters"]["max_length"],
    }
    del stored
    named = {
        "data.teacher": teacher.resolve(),
        "data.unlabelled": texts is not None
        and _saved(read_unlabelled(texts, context, **reading), student),
        "model.encoder": encoder,
        "trainer.max_epochs": epochs,
        "trainer.default_root_dir": student.path,
        "seed_everything": seed,
        "resume": resume,
    }
    layers: list[Layer] = [ONE_DEVICE, preset("method", "majority_soft"), usual]
    layers += [*map(locate, configs), settings or {}]
    layers.append(
        {name: value for name, value in named.items() if value is not None and value is not False}
    )
    return train(Settings("fit", layers), score=("val", "test"))


def _saved(table: Any, run: RunFolder) -> Path:
    """A copy in the run's folder, so that its config.yaml trains the same model again."""
    name = hashlib.sha256(table.write_json().encode()).hexdigest()[:12]
    write_parquet(table, path := run.path / f"unlabelled-{name}.parquet")
    return path.resolve()
