"""`fit`, `validate`, `test` and `predict`: turn their arguments into layers of settings, and run.

These signatures and docstrings are also the commands' options and help, so torch is imported only
once a function is called.
"""

import os
import tempfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from marginal_abuse.data import Source, load_texts, storable
from marginal_abuse.errors import UserError
from marginal_abuse.evaluation.predictions import Predictions
from marginal_abuse.presets import preset
from marginal_abuse.reports import Table
from marginal_abuse.runs import PREDICTIONS, RunFolder, checkpoint_of
from marginal_abuse.tables import write_table
from marginal_abuse.training.config import SOURCE, Layer, Place, given

Configs = Annotated[Iterable[Layer], "python only"]
Settings = Annotated[Mapping[str, Any] | None, "python only"]
LongTexts = Literal["windows", "truncate"]

# Lightning starts further devices by running the caller's whole script again.
_ONE_DEVICE = {"trainer.devices": 1}
_FIGURES = ("n_items", "n_positive", "pr_auc", "cross_entropy", "accuracy")


def fit(
    data: Any = None,
    method: str | None = None,
    *,
    out: Place | None = None,
    encoder: str | None = None,
    frozen: bool | None = None,
    epochs: int | None = None,
    exclude_raters: Any = None,
    warm_start: Place | None = None,
    unseen: bool | None = None,
    seed: int | None = None,
    resume: bool | None = None,
    score: Sequence[str] = ("val",),
    long_texts: LongTexts = "windows",
    configs: Configs = (),
    settings: Settings = None,
    **source: Any,
) -> RunFolder:
    """Train a classifier on your raters' labels, and write it to a run folder.

    Args:
        data: The labels: a file, a folder of files, the name of a public data set, or a YAML config
            that describes them. In Python, also a frame, whose votes are saved in the run folder.
        method: A name from configs/method, such as `majority_soft`. The default, `shared_rater`,
            learns from every vote and allows for how strict each rater is.
        out: The run folder to write. By default, a new one under runs/.
        encoder: The language model to start from: a Hugging Face name or folder, or `scratch` for
            a tiny untrained one. The default, `auto-base`, is RoBERTa for English and XLM-R for
            other languages, and needs a GPU to be quick. On a CPU, use `auto-small`, a MiniLM.
        frozen: A quick preview: train only the last layer, not the encoder.
        epochs: Passes over the training items. By default 2, or up to 10 for a small data set, so
            that there are 150 steps.
        exclude_raters: Leave these raters out of training, or with `flagged`, those whom the audit
            flags on the training votes.
        warm_start: A run or a bundle to go on from, with new items and raters. A run also gives its
            method, what its labels mean, how it split them and its rater filters.
        unseen: With a bundle, which does not record its training items: it never saw these.
        seed: The random seed; 0 by default.
        resume: Go on with an interrupted run in the folder, if there is one.
        score: The splits, of `val` and `test`, to score with the best weights afterwards.
        long_texts: How a text past the length limit is read: whole, in `windows`, as a bundle
            does, or with `truncate` only its start.
        configs: Config files, or mappings of settings. Later ones override earlier ones.
        settings: Any other setting by its dotted name, such as `{"data.batch_size": 16}`.
        **source: Fields of `Source`, such as `positive="toxic"`.

    Returns:
        The run folder.
    """
    if unknown := set(score) - {"val", "test"}:
        raise UserError(f"`score` takes a list of val and test, not {sorted(unknown)}.")
    named = {
        "trainer.default_root_dir": out,
        "trainer.max_epochs": epochs,
        "model.encoder": encoder,
        "model.frozen": frozen,
        "model.warm_start": warm_start,
        "data.exclude_raters": exclude_raters,
        "data.unseen": unseen,
        "data.source": given(asdict(Source.of(data))) | given(source),
        "seed_everything": seed,
        "resume": resume,
    }
    chosen_method: Layer = preset("method", method) if method else {}

    from marginal_abuse.training.fitting import train
    from marginal_abuse.training.parsing import resolve

    config = resolve([_ONE_DEVICE, chosen_method, *configs, settings or {}, given(named)])
    # A frame is read as all the layers say, and saved for other processes and later commands.
    if _is_frame(data):
        folder = config["trainer.default_root_dir"] or str(RunFolder.new())
        saved = storable(data, Path(folder), **config.under(SOURCE) | {"path": None})
        config |= {"trainer.default_root_dir": folder, "data.source": asdict(saved)}
    return train(config, score, long_texts)


@dataclass(frozen=True)
class SplitResults:
    """The folder that `validate`, `test` or `predict` wrote, and its figures.

    Attributes:
        folder: Holds predictions.parquet and, except after `predict`, metrics.json.
        metrics: Figures by name, such as `n_items` and `pr_auc`. Those of each named question are
            under `questions`, and those of each decision under `views`. `predict` gives only
            `n_items`.
    """

    folder: Path
    metrics: dict[str, Any]

    @property
    def predictions(self) -> Predictions:
        """The scored items, read from the folder."""
        return Predictions.load(self.folder / PREDICTIONS)

    def show(self) -> None:
        """Print the figures."""
        figures = [row for row in self.metrics.items() if not isinstance(row[1], dict)]
        Table(str(self.folder), ["metric", "#value"], figures).show()
        if parts := self.metrics.get("questions") or self.metrics.get("views"):
            rows = [[name, *map(part.get, _FIGURES)] for name, part in parts.items()]
            Table("By question or decision", ["name", *(f"#{n}" for n in _FIGURES)], rows).show()


def _scoring_function(command: str, summary: str) -> Callable[..., SplitResults]:
    """Return the function `validate`, `test` or `predict`, which take the same arguments.

    `command` is its name, and `summary` the first line of its help.
    """

    def function(
        run: Place | None = None,
        data: Any = None,
        *,
        out: Place | None = None,
        long_texts: LongTexts = "windows",
        configs: Configs = (),
        settings: Settings = None,
        **source: Any,
    ) -> SplitResults:
        """The checkpoint remembers its settings and where its labels are. Options override them.

        Args:
            run: A run folder, whose best.ckpt is used, or a checkpoint file.
            data: Other labels or texts than those of training: a file, a folder, the name of a
                public data set or a data config. In Python, also a frame.
            out: Where to write. By default RUN/val, RUN/test or RUN/predict. Results for other
                labels, weights or settings get a folder beside that, and change nothing.
            long_texts: A text past the length limit gets the highest score of its `windows`, as
                from a bundle, or with `truncate` that of its start.
            configs: Config files, or mappings of settings. Later ones override earlier ones.
            settings: Any other setting by its dotted name, such as `{"model.pooling": "vote"}`.
            **source: Fields of `Source`, such as `positive="toxic"`.

        Returns:
            The folder that was written, with its figures and predictions.
        """
        from marginal_abuse.training.parsing import resolve
        from marginal_abuse.training.scoring import score_checkpoint

        with tempfile.TemporaryDirectory() as folder:
            fields = _source_to_score(command, data, given(source), Path(folder))
            named = given({"ckpt_path": run and checkpoint_of(run), "data.source": fields})
            config = resolve([_ONE_DEVICE, *configs, settings or {}, named], command)
            return SplitResults(*score_checkpoint(config, command, out, long_texts))

    function.__name__ = function.__qualname__ = command
    function.__doc__ = f"{summary}\n\n        {function.__doc__}"
    function.__test__ = False  # type: ignore[attr-defined]  # or pytest runs `test` on import
    return function


validate = _scoring_function(
    "validate", "Score the validation items, and write predictions.parquet and metrics.json."
)
test = _scoring_function(
    "test", "Score the test items, and write predictions.parquet and metrics.json."
)
predict = _scoring_function(
    "predict", "Score every text of a file, which needs no labels, and write predictions.parquet."
)


def _source_to_score(
    command: str, data: Any, fields: dict[str, Any], folder: Path
) -> dict[str, Any]:
    """Return the fields of `Source`, by name, that override those stored in a checkpoint.

    `data` is what the user asked `command` to score, and `fields` are the user's own fields. If
    `data` is a frame, it is saved in `folder`, and the result points to that file.
    """
    if data is None:
        return fields
    if isinstance(data, str | os.PathLike) and not Source.is_config(data):
        return fields | {"path": data}  # the checkpoint knows how to read it
    if command != "predict" or not _is_frame(data):
        return asdict(storable(data, folder, **fields))
    write_table(load_texts(data, **fields), path := folder / "texts.parquet")
    return given({"path": path, "item": "item", "text": "text", "context": fields.get("context")})


def _is_frame(data: Any) -> bool:
    """Return whether `data` is the data themselves, and not a path, a `Source` or None."""
    return not isinstance(data, Source | str | os.PathLike | None)
