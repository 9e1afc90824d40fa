"""`distil`: teach a standard classifier to give the scores of a run or a bundle."""

import hashlib
import logging
import shlex
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from marginal_abuse.encoding import SMALL_ENCODER
from marginal_abuse.errors import UserError, listed
from marginal_abuse.evaluation import Predictions
from marginal_abuse.runs import RunFolder, checkpoint_of
from marginal_abuse.serving.bundle import MANIFEST, Bundle
from marginal_abuse.tables import write_parquet
from marginal_abuse.training import fit
from marginal_abuse.training.config import Place, given

logger = logging.getLogger(__name__)


def distil(
    run: Place,
    encoder: str = SMALL_ENCODER,
    *,
    texts: Any = None,
    text: str | None = None,
    format: str | None = None,
    encoding: str | None = None,
    labels: Any = None,
    unseen: bool | None = None,
    out: Place | None = None,
    epochs: int | None = None,
    seed: int | None = None,
    resume: bool | None = None,
    configs: Iterable[Place] = (),
    settings: Mapping[str, Any] | None = None,
    **source: Any,
) -> RunFolder:
    """Train a standard classifier, the student, to give the scores of a trained model, the teacher.

    Use it to make a slow model fast, or to get one that transformers can load. The student learns
    from the teacher's training texts and any that you add, and never from a validation or test
    text, or a near copy of one.

    Args:
        run: The teacher: a run folder, or a bundle.
        encoder: The student's encoder: a Hugging Face name or folder. By default, a MiniLM for the
            languages of the labelled texts.
        texts: Unlabelled texts to learn from too: a file or, in Python, a frame. More is better.
        text: The column of texts in `texts`, if it is not found.
        format: The file type of `texts`, such as txt for one text a line.
        encoding: The text encoding of `texts`, such as cp1250. Detected unless given.
        labels: The labels to validate and test the student on, as `fit` takes them. A run knows its
            own. A bundle does not, so it needs them.
        unseen: With a bundle, which does not record its training items: it never saw these labels.
        out: The student's run folder. By default, a new one under runs/.
        epochs: Passes over the texts; by default 3, or more if they are few.
        seed: The random seed; 0 by default.
        resume: Go on with an interrupted run in the folder, if there is one.
        configs: Config files of `fit`, such as configs/trainer/gpu.yaml.
        settings: Any other setting of `fit`, such as `{"model.learning_rate": 5e-5}`.
        **source: Fields of `Source`, for the labels.

    Returns:
        The student's run folder, with its validation and test predictions.
    """
    student = RunFolder(Path(out)) if out else RunFolder.new()
    reading = given({"text": text, "format": format, "encoding": encoding})
    if epochs is not None and epochs < 1:
        raise UserError(f"`epochs` must be at least 1, not {epochs}.")
    if reading and texts is None:
        raise UserError(f"{listed(reading)} says how to read --texts, which was not given.")
    if student.best.is_file() and not resume:
        raise UserError(f"{student} already holds a run. Choose another --out, or pass --resume.")

    from marginal_abuse.models.checkpoint import DATA_SETTINGS, KEY, read_checkpoint
    from marginal_abuse.training.distillation import read_unlabelled
    from marginal_abuse.training.warm_start import kept_source

    teacher = Path(run).resolve()
    if (teacher / MANIFEST).is_file():
        if labels is None:
            raise UserError(
                f"{run} is a bundle, which knows no labels. Give the run folder that `fit` wrote, "
                "or give --labels that the bundle never saw, and --unseen."
            )
        bundle = Bundle.read(teacher)
        context = list(bundle.context)
        max_length = bundle.max_length
        data: dict[str, Any] = {"source": {"context": context}}
    else:
        teacher = checkpoint_of(teacher)
        stored = read_checkpoint(teacher)
        context = stored[KEY]["context"]
        max_length = stored["hyper_parameters"]["max_length"]
        data = {name: stored[DATA_SETTINGS].get(name) for name in ("source", "fold")}
        if labels is not None:
            data = {"source": kept_source(data["source"], source)}
        elif stored[DATA_SETTINGS].get("cross_fit"):
            raise UserError(
                f"{run} has learnt from all of its labels, so none is left to validate a student. "
                "Give newer ones as --labels, or give `build` your texts as --unlabelled."
            )
        del stored  # it is large
    data["teacher"] = teacher
    if texts is not None:  # a copy, so that the run's config.yaml trains the same model again
        table = read_unlabelled(texts, context, **reading)
        name = hashlib.sha256(table.write_json().encode()).hexdigest()[:12]
        data["unlabelled"] = (student.path / f"unlabelled-{name}.parquet").resolve()
        write_parquet(table, data["unlabelled"])

    usual = {"data": data, "model.readout": "native", "model.max_length": max_length}
    fit(
        labels,
        "majority_soft",
        out=student,
        encoder=encoder,
        epochs=epochs,
        unseen=unseen,
        seed=seed,
        resume=resume,
        score=("val", "test"),
        configs=[usual, *configs],
        settings=settings,
        **source,
    )
    # The student is judged as its teacher is: on the new items apart, and by the same gold labels.
    taught_by = RunFolder(teacher.parent)
    marked = taught_by.marked if taught_by.marked.is_file() else taught_by.predictions("test")
    if marked.is_file() and labels is None and "gold" not in source:
        Predictions.load(marked).save(student.marked)
    logger.info(
        f"Next, see what it lost: marginal-abuse evaluate {shlex.quote(str(student))} --against "
        f"{shlex.quote(str(run))}{' --unseen' if unseen else ''}"
    )
    return student
