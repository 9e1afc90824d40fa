"""`Source`: the settings that say where the labels are, how to read them and how to split them.

Its docstring is the `--help` of every command that reads labels.
"""

import csv
import os
import re
import shlex
from collections.abc import Iterable
from dataclasses import KW_ONLY, dataclass, replace
from pathlib import Path
from textwrap import indent
from typing import Any

import yaml

from marginal_abuse.errors import UserError, listed
from marginal_abuse.migrations import with_earlier_draw
from marginal_abuse.presets import locate

MAPPING = ("positive", "negative", "grades", "options")  # these decide a question's kind
SIDE_FILES = ("texts", "gold", "suggestions", "backgrounds")  # what `path` may come with
# What a setting means when it is not given. For any other, None means "none" or "detect it".
DEFAULTS: dict[str, Any] = {
    "repeats": "merge",
    "val_fraction": 0.15,
    "test_fraction": 0.15,
    "split_seed": 0,
}
_CHOICES = {
    "repeats": ("merge", "last", "error"),
    "rater_scope": ("file", "column", "all"),
    "gold_sample": ("random", "picked"),
    "draw": ("stable", "stratified"),
    "doubts": ("ask", "ignore", "keep_strays"),
}
_OF_A_QUESTION = ("name", "label", "skip", "harmless", *MAPPING)
_WORD = r"(?:[^\W_]|,)"  # a letter, a digit or a comma

# YAML turns `[yes]` into a boolean and `[-1]` into a number before a Source sees them.
LabelValues = list[str | bool | int | float] | str | bool | int | float | None
Columns = str | list[str] | None


@dataclass(frozen=True)
class Source:
    """Where the labels are, and how to read them.

    A setting that is not given is None. A list may be written as `[a,b]` or `a,b`.

    Args:
        path: A file, a folder of files, or the name of a public data set.
        format: The file type or the labelling tool. Detected from the content unless given.
        encoding: The text encoding of the files, such as `cp1250`. Detected unless given.
        texts: A second file with the texts, joined on the item id.
        gold: A table of `item,label` from experts. Training leaves these items out, and results
            are reported against them too. In `aggregate`, bayesian and with_text learn from them.
        gold_sample: `random` if the gold items are a random sample. Half of them then go to
            validation, where they set the threshold if they hold enough positives. By default
            `picked`: all are tested, and the raters' vote sets the threshold.
        backgrounds: A second file with a row for each rater: their id, and facts such as age or
            team. `--rater_groups` compares raters by these. No model reads them.
        suggestions: The file that `suggest` wrote, or a folder of such files, if your labelling
            tool dropped the ids or the texts. `none` treats suggested items like any others.
        item: The column of item ids, or a list of columns that are the id together, such as
            `thread,turn`. Without one, rows with the same text are one item. With `none` and no
            text, the rows are numbered from 1.
        rater: The column of rater ids. Give `file` if each file is one rater's, or `none` if nobody
            knows who gave the votes.
        label: The column of labels. A list, such as `hate,threat`, is several questions. If each
            option has a 0/1 column, give the name that those columns start with. For several votes
            in a row, give patterns, such as `rude_*` here and `coder_*` as `rater`; `item` and
            `text` take patterns too. With `questions`, it picks some of those by name.
        text: The column of texts.
        context: Columns that a model reads before the text, such as `post` for a reply.
        raters: If each rater has a column: a list of their names, or a pattern such as
            `label_[0-9]*`.
        items: If each rater has a row and each item a column, as in a survey: a list of the items'
            columns, or a pattern such as `Q[0-9]*`.
        counts: If each column holds the number of votes for one class: a list of those columns, or
            a pattern such as `n_*`. Their names are the labels, and the raters are unknown.
        rater_scope: If several files or columns use the same rater ids: `file` or `column` if an id
            is another person in each, or `all` if it is the same person everywhere.
        repeats: What to do when a rater answered an item more than once: `merge` (the default: take
            their most frequent answer, or none if there is a tie), `last` or `error`.
        positive: The labels that the model should flag, such as `toxic,hateful`.
        negative: The labels that it should not flag. It is needed if several other words occur.
        skip: Labels that should not count as votes, such as `unsure`.
        grades: The label values as a scale, lowest first, such as `none,mild,severe`.
        harmless: If the labels are classes in no order: the one that needs no flag, such as
            `normal`. `score` is then the probability of any other. Without it there is no `score`.
        options: If raters could tick several options: the options that should each become a yes/no
            question, such as `insult,threat`, or `all`.
        questions: Several questions by name, each with its own `label` (by default its name),
            `positive`, `negative`, `skip`, `grades`, `harmless` or `options`, as in YAML.
        doubts: `ask` (the default) stops where the values suggest that these settings misread the
            file, as when the raters' columns look like counts. `ignore` reads on. `keep_strays`
            only lets a stray label beside yes and no be a class.
        split: The column that says train, val or test; `none` ignores the data's own splits.
        time: A column of times to split by. The latest items are the test split.
        group: A column to split by, such as an author or thread. A group stays in one split.
        val_fraction: The share of items for validation, if the data has no such split. By default
            0.15.
        test_fraction: The share of items for testing, if the data has no such split. By default
            0.15.
        split_seed: The seed of the split. By default 0.
        draw: `stable` (the default) splits each item by its own text or group, so that it stays in
            its split when labels are added. `stratified` gives each split its exact share of each
            class, and is the default for named and simulated sets.
    """

    # The files
    path: str | None = None
    _: KW_ONLY
    format: str | None = None
    encoding: str | None = None
    texts: str | None = None
    gold: str | None = None
    gold_sample: str | None = None
    backgrounds: str | None = None
    suggestions: str | None = None
    # The columns, and who gave each vote
    item: Columns = None
    rater: str | None = None
    label: Columns = None
    text: str | None = None
    context: LabelValues = None
    raters: Columns = None
    items: Columns = None
    counts: Columns = None
    rater_scope: str | None = None
    repeats: str | None = None
    # The questions
    positive: LabelValues = None
    negative: LabelValues = None
    skip: LabelValues = None
    grades: LabelValues = None
    harmless: str | None = None
    options: LabelValues = None
    questions: list[dict[str, str | list[str]]] | dict[str, Any] | str | None = None
    doubts: str | None = None
    # The split
    split: str | None = None
    time: str | None = None
    group: str | None = None
    val_fraction: float | None = None
    test_fraction: float | None = None
    split_seed: int | None = None
    draw: str | None = None

    def __post_init__(self) -> None:
        given = {k: _normalised(k, v) for k, v in vars(self).items() if v is not None}
        vars(self).update(given)  # the class is frozen
        layouts = (self.raters, self.counts, self.items or self.rater not in (None, "none"))
        if sum(map(bool, layouts)) > 1:
            raise UserError(
                "Give only one of `raters` (a column for each rater), `counts` (a column for each "
                "class), `items` (a row for each rater) and `rater` (a row for each vote). Only "
                "`rater: none` may be given with `raters` or `counts`."
            )
        if self.counts:
            vars(self)["rater"] = "none"
        try:
            "".encode(self.encoding or "utf-8")
        except (LookupError, ValueError):
            raise UserError(
                f"There is no encoding {self.encoding!r}. An example is cp1252."
            ) from None
        settings = DEFAULTS | given
        val = settings["val_fraction"]
        test = settings["test_fraction"]
        if not (val >= 0 and test >= 0 and val + test < 1):
            raise UserError(
                f"`val_fraction` ({val}) and `test_fraction` ({test}) must not be negative, "
                "and must add up to less than 1."
            )
        if settings["split_seed"] < 0:
            raise UserError(f"`split_seed` is {self.split_seed}; it must not be negative.")

    @property
    def by_file(self) -> bool:
        """Whether files tell raters apart."""
        return "file" in (self.rater, self.rater_scope)

    @property
    def asks(self) -> bool:
        """Whether to stop where the values suggest that these settings misread the file."""
        return self.doubts != "ignore"

    def with_defaults(self) -> "Source":
        """Return the source with the `DEFAULTS` filled in, to store it or to compare it."""
        return replace(self, **{k: v for k, v in DEFAULTS.items() if getattr(self, k) is None})

    @classmethod
    def of(cls, given: Any = None, **changes: Any) -> "Source":
        """Return the source that a `Source`, a path, a set's name or a data config stands for.

        `changes` override its fields. If `given` is a frame or None, only they are set. A data
        config is a YAML file with the fields under `data.source`.
        """
        if isinstance(given, str | os.PathLike):
            named = cls._configured(locate(given)) if cls.is_config(given) else {"path": given}
            changes = named | changes
        base = given if isinstance(given, Source) else cls()
        if unknown := changes.keys() - vars(base):
            raise UserError(f"A data source has no setting {listed(sorted(unknown, key=str))}.")
        return replace(base, **changes)

    @staticmethod
    def is_config(path: str | os.PathLike[str]) -> bool:
        """Return whether a path names a data config, and not the labels themselves."""
        return Path(path).suffix in (".yaml", ".yml")

    @staticmethod
    def fields_in(config: str | bytes) -> dict[str, Any] | None:
        """Return {field: value} from a config's YAML text, or None if it has no `data.source`.

        Numbers and booleans stay the strings that were typed.
        """
        level = yaml.load(config, AsTyped)
        asked: dict[str, Any] = {}
        for key in ("data", "source", ""):  # `questions` may stand at any of these depths
            if not isinstance(level, dict):
                return asked or None
            settings = level.get("init_args", level)
            if settings.get("questions"):
                asked = {"questions": question_list(settings["questions"])}
            level = settings.get(key)
        return with_earlier_draw(settings) | asked

    @classmethod
    def _configured(cls, path: Path) -> dict[str, Any]:
        """Return the fields that a data config gives a value, or refuse the file."""
        try:
            settings = cls.fields_in(path.read_bytes())
        except (OSError, yaml.YAMLError) as error:
            raise UserError(f"Cannot read {path}: {getattr(error, 'strerror', error)}") from error
        if settings is None:
            raise UserError(f"{path} is not a data config: it has no `data.source`.")
        return {name: value for name, value in settings.items() if value not in (None, "")}


class AsTyped(yaml.SafeLoader):
    """A YAML loader that reads every value but null as text, so that a label `no` is not false."""

    yaml_implicit_resolvers = {  # noqa: RUF012
        start: [rule for rule in rules if rule[0].endswith((":null", ":merge"))]
        for start, rules in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        for key, value in node.value:  # YAML would keep only the last question of a name
            if key.value == "questions" and isinstance(value, yaml.MappingNode):
                refuse_repeated([str(name.value) for name, _ in value.value])
        return super().construct_mapping(node, deep)


def as_list(given: Any, known: Iterable[str] = ()) -> list[str]:
    """Return a list, one value, `[a,b]` or `a,b` as a list of strings. None and "" are empty.

    Quotes keep a value with a comma whole, as in `a,"b, c"`. So does `known`, which holds the
    columns or labels that the values are meant to name: `b, c` is one value if it occurs there.
    """
    if given in (None, ""):
        return []
    if isinstance(given, str) and given.startswith("[") and given.endswith("]"):
        given = given[1:-1]
    elif not _is_bare_list(given) or _occurs(given, known):
        values = given if isinstance(given, list | tuple | set) else [given]
        return [str(value).lower() if isinstance(value, bool) else str(value) for value in values]
    quote = "'" if given.lstrip().startswith("'") else '"'
    rows = csv.reader(given.splitlines(), quotechar=quote, skipinitialspace=True)
    return [cell.strip() for row in rows for cell in row if cell.strip()]


def flag(setting: str, values: Iterable[str]) -> str:
    """Return the flag that gives a setting this list, ready to paste into a shell."""
    cells = (f'"{value}"' if "," in value else value for value in values)
    return f"--{setting} " + shlex.quote(f"[{','.join(cells)}]")


def question_list(given: Any) -> list[dict[str, Any]]:
    """Return the setting `questions` as a list of dicts, from a mapping, a list or their YAML.

    Each has a `name`, and any of `label`, `skip`, `harmless` and the settings in `MAPPING`.
    """
    if isinstance(given, str):
        try:
            given = yaml.load("questions:\n" + indent(given, " "), AsTyped)["questions"]
        except yaml.YAMLError as error:
            raise UserError(f"`questions` is not valid YAML: {error}") from error
    if isinstance(given, dict):
        given = [
            {"name": name, **(settings or {})} if isinstance(settings or {}, dict) else name
            for name, settings in given.items()
        ]
    if not given:
        return []
    questions = []
    for entry in given if isinstance(given, list | tuple) else [given]:
        if not (isinstance(entry, dict) and str(entry.get("name") or "").strip()):
            raise UserError(
                f"In `questions`, {entry!r} is not a name with settings. "
                "An example is {hate: {label: is_hate}, severity: {grades: [none, mild, severe]}}."
            )
        if unknown := [key for key in entry if key not in _OF_A_QUESTION]:
            raise UserError(
                f"The question {entry['name']!r} has the setting {listed(unknown)}. "
                f"A question can only have {listed(_OF_A_QUESTION[1:])}."
            )
        questions.append(
            {
                key: str(value).strip()
                if key in ("name", "label", "harmless")
                else _normalised(key, value)
                for key, value in entry.items()
                if value not in (None, "", [])
            }
        )
    return questions


def refuse_repeated(names: list[str]) -> None:
    """Refuse two questions whose names differ at most in case."""
    folded = [name.casefold() for name in names]
    if twice := sorted({name for name in names if folded.count(name.casefold()) > 1}):
        raise UserError(f"Two questions are named {listed(twice)}. Give each its own name.")


def _normalised(name: str, value: Any) -> Any:
    """Return a setting in its one stored form, or refuse it.

    A bare `a,b` stays a string, because only the data can tell whether it is one value or two.
    """
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if name in _CHOICES:
        if value not in _CHOICES[name]:
            raise UserError(f"`{name}` is {value!r}; it must be one of {listed(_CHOICES[name])}.")
    elif name in DEFAULTS:  # a command line or a config gives numbers as text
        try:
            return type(DEFAULTS[name])(value)
        except (TypeError, ValueError):
            raise UserError(f"`{name}` must be a number, and is {value!r}.") from None
    elif name == "questions":
        return question_list(value) or None
    elif name in ("raters", "items", "counts"):
        # These are patterns with commas between them, in which `[0-9]` is no list.
        if not isinstance(value, str) or re.fullmatch(r"\[[^]]*,[^]]*\]", value):
            return ",".join(column.replace(",", "?") for column in as_list(value)) or None
    elif name in (*MAPPING, "skip", "context"):
        if name == "grades" or not _is_bare_list(value):
            return as_list(value) or None
    elif name in ("item", "label") and not _is_bare_list(value):
        if len(columns := as_list(value)) > 1:
            return columns
        if not isinstance(value, str):  # a string stays whole, as `[0-9]` may be a pattern
            return next(iter(columns), None)
    return value


def _is_bare_list(given: Any) -> bool:
    """Return whether this is a string with a comma outside brackets, unlike `label_[1,2]`."""
    return isinstance(given, str) and "," in re.sub(r"(?s)^\[.*\]$|\[[^]]*\]", "", given)


def _occurs(value: str, known: Iterable[str]) -> bool:
    """Return whether `a,b` is one of `known`, or a part of one, as in `Answer.a,b` or `a,b|c`."""
    words = r"\s*,\s*".join(re.escape(word.strip()) for word in value.split(","))
    whole = re.compile(rf"(?i)(?<!{_WORD})(?<!{_WORD} ){words}(?! ?{_WORD})")
    return any(map(whole.search, known))
