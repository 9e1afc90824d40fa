"""Where the labels are, and how to read them."""

import csv
import os
from dataclasses import dataclass, fields, replace
from pathlib import Path
from textwrap import indent
from typing import Any

import yaml

from marginal_abuse.errors import UserError, listed
from marginal_abuse.presets import locate

REPEATS = ("merge", "last", "error")
RATER_SCOPES = ("file", "column", "all")
MAPPING = ("positive", "negative", "grades", "options")  # these decide a question's kind
SIDE_FILES = ("texts", "gold", "suggestions", "backgrounds")  # what `path` may come with
_OF_A_QUESTION = ("name", "label", "skip", *MAPPING)

# YAML turns `[yes]` into a boolean and `[-1]` into a number before a Source sees them.
LabelValues = list[str | bool | int | float] | str | bool | int | float | None


@dataclass(frozen=True)
class Source:
    """Where the labels are, and how to read them.

    Args:
        path: A file, a folder of files, or the name of a public data set.
        format: The file type or the labelling tool. Detected from the content unless given.
        item: The column of item ids, or a list of columns that are the id together, such as
            `[thread,turn]`. Without one, rows with the same text are one item.
        rater: The column of rater ids. Give `file` if each file is one rater's, or `none` if nobody
            knows who gave the votes.
        label: The column of labels. A list, such as `[hate,threat]`, is several questions. If each
            option has a 0/1 column, give the name that those columns start with. For several votes
            in a row, give patterns, such as `rude_*` here and `coder_*` as `rater`; `item` and
            `text` take patterns too. With `questions`, it picks some of those by name.
        text: The column of texts.
        raters: If each rater has a column: a pattern for their names, such as `label_[0-9]*`.
        texts: A second file with the texts, joined on the item id.
        positive: The labels that the model should flag, such as `[toxic,hateful]`.
        negative: The labels that it should not flag. By default, all the others.
        skip: Labels that should not count as votes, such as `[unsure]`.
        repeats: What to do when a rater answered an item more than once: `merge` (take their most
            frequent answer, or none if there is a tie), `last` or `error`.
        split: The column that says train, val or test; `none` ignores the data's own splits.
        time: A column of times to split by. The latest items are the test split.
        group: A column to split by, such as an author or thread. A group stays in one split.
        val_fraction: The share of items for validation, if the data has no such split.
        test_fraction: The share of items for testing, if the data has no such split.
        split_seed: The seed of the split.
        items: If each rater has a row and each item a column, as in a survey: a pattern for the
            names of the items' columns, such as `Q[0-9]*`.
        rater_scope: If several files or columns use the same rater ids: `file` or `column` if an id
            is another person in each, or `all` if it is the same person everywhere.
        encoding: The text encoding of the files, such as `cp1250`. Detected unless given.
        gold: A table of `item,label` from experts. Training leaves these items out, and results
            are reported against them too. In `aggregate`, bayesian and with_text learn from them.
        grades: The label values as a scale, lowest first, such as `[none,mild,severe]`.
        context: Columns that a model reads before the text, such as `[post]` for a reply.
        options: If raters could tick several options: the options that should each become a yes/no
            question, such as `[insult,threat]`, or `all`.
        questions: Several questions by name, each with its own `label` (by default its name),
            `positive`, `negative`, `skip`, `grades` or `options`, as in YAML.
        suggestions: The file that `suggest` wrote, or a folder of such files, if your labelling
            tool dropped its columns `item` and `kind`. `none` says that `kind` is your own column.
        backgrounds: A second file with a row for each rater: their id, and facts such as age or
            team. `--rater_groups` compares raters by these. No model reads them.
    """

    path: str | None = None
    format: str | None = None
    item: str | list[str] | None = None
    rater: str | None = None
    label: str | list[str] | None = None
    text: str | None = None
    raters: str | None = None
    texts: str | None = None
    positive: LabelValues = None
    negative: LabelValues = None
    skip: LabelValues = None
    repeats: str = "merge"
    split: str | None = None
    time: str | None = None
    group: str | None = None
    val_fraction: float = 0.15
    test_fraction: float = 0.15
    split_seed: int = 0
    items: str | None = None
    rater_scope: str | None = None
    encoding: str | None = None
    gold: str | None = None
    grades: LabelValues = None
    context: LabelValues = None
    options: LabelValues = None
    questions: list[dict[str, str | list[str]]] | dict[str, Any] | str | None = None
    suggestions: str | None = None
    backgrounds: str | None = None

    def __post_init__(self) -> None:
        for name in ("path", *SIDE_FILES):
            if isinstance(value := getattr(self, name), os.PathLike):
                object.__setattr__(self, name, os.fspath(value))
        for name in (*MAPPING, "skip", "context"):
            object.__setattr__(self, name, label_values(getattr(self, name)) or None)
        object.__setattr__(self, "questions", question_list(self.questions) or None)
        if self.repeats not in REPEATS:
            raise UserError(f"`repeats` is {self.repeats!r}; it must be one of {listed(REPEATS)}.")
        for name in ("item", "label"):
            if len(keys := label_values(given := getattr(self, name))) > 1:
                object.__setattr__(self, name, keys)
            elif isinstance(given, list | tuple):
                object.__setattr__(self, name, next(iter(keys), None))
        if self.rater_scope not in (None, *RATER_SCOPES):
            raise UserError(
                f"`rater_scope` is {self.rater_scope!r}; it must be one of {listed(RATER_SCOPES)}."
            )
        if self.raters and (self.items or self.rater not in (None, "none")):
            raise UserError(
                "Give only one of `raters` (a column for each rater), `items` (a row for each "
                "rater) and `rater` (a row for each vote). Only `rater: none` may be given with "
                "`raters`."
            )
        try:
            "".encode(self.encoding or "utf-8")
        except (LookupError, ValueError):
            raise UserError(
                f"There is no encoding {self.encoding!r}. An example is cp1252."
            ) from None
        val, test = self.val_fraction, self.test_fraction
        if not (val >= 0 and test >= 0 and val + test < 1):
            raise UserError(
                f"`val_fraction` ({val}) and `test_fraction` ({test}) must not be negative, "
                "and must add up to less than 1."
            )
        if self.split_seed < 0:
            raise UserError(f"`split_seed` is {self.split_seed}; it must not be negative.")

    @property
    def by_file(self) -> bool:
        """Whether files tell raters apart."""
        return "file" in (self.rater, self.rater_scope)

    @classmethod
    def of(cls, given: Any = None, **changes: Any) -> "Source":
        """The source that a `Source`, a path, a set's name or a data config stands for.

        `changes` override its fields, and may give numbers as text. A frame has only those.
        """
        base = given if isinstance(given, Source) else cls()
        if isinstance(given, str | os.PathLike):
            named = cls._configured(locate(given)) if cls.is_config(given) else {"path": given}
            changes = named | changes
        defaults = {field.name: field.default for field in fields(cls)}
        for name, value in changes.items():
            if name not in defaults:
                raise UserError(f"A data source has no setting {name!r}.")
            if (number := type(defaults[name])) in (int, float):
                try:
                    changes[name] = number(value)
                except (TypeError, ValueError):
                    raise UserError(f"`{name}` must be a number, and is {value!r}.") from None
        return replace(base, **changes)

    @classmethod
    def from_config(cls, path: str | os.PathLike[str]) -> "Source":
        """Read the `data.source` part of a config file."""
        return cls.of(**cls._configured(locate(path)))

    @staticmethod
    def is_config(path: str | os.PathLike[str]) -> bool:
        return Path(path).suffix in (".yaml", ".yml")

    @staticmethod
    def fields_in(config: str | bytes) -> dict[str, Any] | None:
        """The fields that a config's text sets, as they were typed: YAML reads `no` as false."""
        found = yaml.load(config, AsTyped)
        asked: dict[str, Any] = {}
        for key in ("data", "source", ""):  # `questions` may stand at any of these depths
            if not isinstance(found, dict):
                return asked or None
            level = found.get("init_args", found)
            if level.get("questions"):
                asked = {"questions": question_list(level["questions"])}
            found = level.get(key)
        return dict(level | asked)

    @classmethod
    def _configured(cls, path: Path) -> dict[str, Any]:
        try:
            found = cls.fields_in(path.read_bytes())
        except (OSError, yaml.YAMLError) as error:
            raise UserError(f"Cannot read {path}: {getattr(error, 'strerror', error)}") from error
        if found is None:
            raise UserError(f"{path} is not a data config: it has no `data.source`.")
        return {name: value for name, value in found.items() if value not in (None, "")}


class AsTyped(yaml.SafeLoader):
    """Reads every value but null as text, since labels and column names are text."""

    yaml_implicit_resolvers = {  # noqa: RUF012
        start: [rule for rule in rules if rule[0].endswith((":null", ":merge"))]
        for start, rules in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        for key, value in node.value:  # YAML would keep only the last question of a name
            if key.value == "questions" and isinstance(value, yaml.MappingNode):
                refuse_repeated([str(name.value) for name, _ in value.value])
        return super().construct_mapping(node, deep)


def question_list(given: Any) -> list[dict[str, Any]]:
    """Questions, from a mapping, a list or the YAML of either, as a list that holds their names."""
    if isinstance(given, str):
        try:
            given = yaml.load("questions:\n" + indent(given, " "), AsTyped)["questions"]
        except yaml.YAMLError as error:
            raise UserError(f"`questions` is not valid YAML: {error}") from error
    if isinstance(given, dict):
        given = [
            {"name": n, **own} if isinstance(own := given[n] or {}, dict) else n for n in given
        ]
    entries = given if isinstance(given, list | tuple) else [given] * bool(given)
    for entry in entries:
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
    return [
        {
            key: str(value).strip() if key in ("name", "label") else label_values(value)
            for key, value in entry.items()
            if value not in (None, "", [])
        }
        for entry in entries
    ]


def refuse_repeated(names: list[str]) -> None:
    folded = [name.casefold() for name in names]
    if twice := sorted({name for name in names if folded.count(name.casefold()) > 1}):
        raise UserError(f"Two questions are named {listed(twice)}. Give each its own name.")


def label_values(given: LabelValues | list[str]) -> list[str]:
    """One value, a list, or a list typed as `[a, "b, c"]`, as a list of strings."""
    if given is None:
        return []
    if isinstance(given, str) and given.startswith("[") and given.endswith("]"):
        quote = "'" if given[1:].lstrip().startswith("'") else '"'
        cells = csv.reader(given[1:-1].splitlines(), quotechar=quote, skipinitialspace=True)
        return [cell.strip() for row in cells for cell in row if cell.strip()]
    values = given if isinstance(given, list | tuple | set) else [given]
    return [str(value).lower() if isinstance(value, bool) else str(value) for value in values]
