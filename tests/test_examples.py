"""The docs are the contract: every example on every page runs or, if it cannot here, parses."""

import json
import pkgutil
import re
import shlex
import shutil
from itertools import pairwise
from pathlib import Path

import polars as pl
import pytest
import yaml

from marginal_abuse.cli import COMMANDS, main
from marginal_abuse.cli.options import CommandParser
from marginal_abuse.data import load_questions, simulate
from marginal_abuse.data.datasets import DATA_SETS
from marginal_abuse.shipping.evaluate import read_target

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# test_docs.py runs these from start to end.
TOLD_WHOLE = ("README.md", "tutorial.md", "python-api.md", "contributing.md")
EXAMPLES, OUTPUTS = ("bash", "sh", "python", "yaml", "csv", "json"), ("text", "promql")
OTHER_PROGRAMS = (".", "curl", "docker", "eval", "export", "make", "mkdir", "mv", "pip", "pytest")
LIGHTNING = ("fit", "validate", "test", "predict")
# What a line may need that a test lacks: a download, a GPU, a cluster, or a benchmark's output.
NEEDS_MORE = re.compile(rf"\b({'|'.join(DATA_SETS.keys() - {'simulated'})})\b|gpu|slurm|runs/")
SMALL = {
    "fit": ["--trainer.max_steps=3", "--trainer.devices=1"],
    "compare": ["--dry-run", "--model.encoder=scratch"],
    "distil": ["--encoder=scratch", "--epochs=1"],
    "suggest": ["--encoder=scratch"],
    "budget": ["--encoder=scratch", "--draws=2"],
}
PLACEHOLDERS = {
    "DATA": "configs/data/simulated.yaml",
    "METHOD": "configs/method/majority.yaml",
    "google-bert/bert-base-uncased": "scratch",
    "auto-small": "scratch",
}
RATERS = ["ann", "bob", "cyd", "dee", "eli", "fay", "gpt-4o", "vendor"]


def blocks(page):
    """Each fenced block's language and text."""
    return re.findall(r"^ *```(\w*)\n(.*?)^ *```", page.read_text(), re.DOTALL | re.MULTILINE)


def shell_lines(page):
    text = "".join(text for language, text in blocks(page) if language in ("bash", "sh"))
    lines = (shlex.split(line, comments=True) for line in text.replace("\\\n", " ").splitlines())
    return [line for line in lines if line]


def own_arguments(line):
    """The arguments that a shell line gives this program, however it is started, or None."""
    if line[:2] == ["sbatch", "scripts/train.sbatch"]:
        return ["fit", *line[3:]]
    starts = [k for k, word in enumerate(line[:-1]) if line[k + 1] in COMMANDS]
    names = ("marginal-abuse", "marginal_abuse", "main.py")
    return next((line[k + 1 :] for k in starts if line[k] in names), None)


def votes(**settings):
    """Simulated votes, with each column that some example names."""
    crowd = simulate(n_items=240, n_raters=8, prevalence=0.45, context=1, **settings).annotations
    table = crowd.items.select("item", "text", "post")[crowd.item_index]
    yes, rater = pl.Series(crowd.label_index > 0), pl.Series(crowd.rater_index)
    grade = yes.cast(int) * (1 + rater % 3)
    return table.with_columns(
        rater=pl.Series(RATERS).gather(rater),
        label=pl.Series(["fine", "toxic"]).gather(yes.cast(int)),
        hate=yes,
        threat=yes & (rater != 0),
        severity=pl.Series(["none", "low", "medium", "high"]).gather(grade),
        rules=pl.Series(["", "insult", "threat", "insult|threat"]).gather(grade),
        age=pl.Series(["young", "old"]).gather(rater % 2),
    )


def write_labels(line):
    """Write the label files in the shape that this line speaks of."""
    table, text = votes(), " ".join(line)
    if "--grades" in text:
        grades = {"low": "mild", "medium": "severe", "high": "severe"}
        table = table.with_columns(label=pl.col("severity").replace(grades))
    if "reply" in text or "policy.yaml" in text:
        table = table.drop("label", "age").rename({"text": "reply"})
    elif "hate,threat" in text:
        table = table.select("item", "rater", "text", "hate", "threat")
    else:
        table = table.select("item", "rater", "text", "label", *({"age"} - {*text.split(",")}))
    table.write_csv("labels.csv")
    table.drop("text" if "--texts" in line else []).write_csv("votes.csv")


@pytest.fixture(scope="module")
def prepared(tmp_path_factory):
    """A folder with the files, runs and bundles that the examples name."""
    folder = tmp_path_factory.mktemp("examples")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        table = votes().select("item", "rater", "text", "label", "age")
        items = table.unique("item", keep="first", maintain_order=True)
        Path("labels").mkdir()
        for name in ("labels/first.csv", "more_votes.csv", "newer_labels.csv", "both.csv"):
            table.write_csv(name)
        new = votes(seed=1).unique("item", maintain_order=True)
        new = new.select(item="n" + pl.col("item"), text="text")
        for name in ("new.csv", "unlabelled.csv", "traffic.csv"):
            new.write_csv(name)
        items.select("item", "text").write_csv("comments.csv")
        share = (pl.col("label") == "toxic").mean() * 0.9 + 0.05
        for name in ("vendor.csv", "perspective.csv"):
            table.group_by("item").agg(score=share).sort("item").write_csv(name)
        teams = {"rater": RATERS, "team": ["a"] * 4 + ["b"] * 4, "age": ["young", "old"] * 4}
        pl.DataFrame(teams).write_csv("raters.csv")
        abuse = pl.Series(["insult", "threat", "unsure"] * len(table))[: len(table)]
        abuse = pl.when(pl.col("label") == "toxic").then(abuse).otherwise(pl.lit("fine"))
        table.select("item", "rater", "text", abuse=abuse).write_json("export.json")
        wide = table.select(
            "text",
            rater="label_" + pl.col("rater").rank("dense").cast(str),
            label=pl.col("label").replace("toxic", "hateful"),
        )
        wide.pivot("rater", index="text", aggregate_function="first").write_csv("wide.csv")
        fit = ["fit", "--config=configs/method/multi_task.yaml", "--trainer.max_steps=40"]
        fit += [f"--data.source.path={folder}/labels/first.csv", "--data.source.positive=toxic"]
        fit += ["--model.encoder=scratch", "--trainer.devices=1"]
        assert main([*fit, "--trainer.default_root_dir=RUN"]) == 0
        assert main(["export", "RUN", "--out=bundle"]) == 0
        votes(seed=1).select("text", "rater", "label").write_csv("labels/march.csv")
        for name in ("run", "last_month", "model", "model2", "people", "helped"):
            shutil.copytree("RUN", name)
    return folder


@pytest.fixture
def _in_the_folder(prepared, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(prepared, tmp_path / "work"))
    write_labels([])


def has(page, *languages):
    return page.name not in TOLD_WHOLE and any(kind in languages for kind, _ in blocks(page))


def pages_with(*languages):
    found = [page for page in PAGES if has(page, *languages)]
    return pytest.mark.parametrize("page", found, ids=lambda page: page.name)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_block_and_shell_line_is_of_a_kind_that_is_checked(page):
    assert {language for language, _ in blocks(page)} <= {*EXAMPLES, *OUTPUTS}
    for line in shell_lines(page):
        line = [word for word in line if not re.match(r"[A-Z_]+=", word)]
        is_python = line[:2] == ["python", "-m"] and re.match(r"venv|benchmarks\.", line[2])
        assert own_arguments(line) or line[0] in OTHER_PROGRAMS or is_python, line


@pages_with("bash", "sh")
@pytest.mark.usefixtures("_in_the_folder")
def test_the_commands_run_or_parse(page, cli):
    for language, text in blocks(page):
        if language == "yaml" and (named := re.match(r"# (\S+\.yaml)\n", text)):
            Path(named[1]).write_text(text)
    for line in filter(own_arguments, shell_lines(page)):
        name, *args = [PLACEHOLDERS.get(word, word) for word in own_arguments(line)]
        if name in ("serve", "build") or NEEDS_MORE.search(" ".join(line)) or "public" in args:
            if name in LIGHTNING:
                result = cli(name, *args, "--print_config")
                assert result.status == 0, (line, result.err)
                assert "trainer" in yaml.safe_load(result.out)
            else:
                function = pkgutil.resolve_name(f"marginal_abuse.{COMMANDS[name].function}")
                assert CommandParser(name, function, COMMANDS[name].positional).keywords(args)
            continue
        if {"labels.csv", "votes.csv", "policy.yaml"} & set(line):
            write_labels(line)
        args += SMALL.get(name, [])
        if name == "fit" and not re.search("encoder|warm_start|ckpt_path", " ".join(args)):
            args.append("--model.encoder=scratch")
        for flag, value in pairwise(args):
            goes_on = "--resume" in args or name == "monitor"
            if flag in ("--out", "--trainer.default_root_dir") and not goes_on:
                shutil.rmtree(value, ignore_errors=True)
        result = cli(name, *args)
        assert result.status == 0, (line, result.err)


@pages_with("python")
@pytest.mark.usefixtures("_in_the_folder")
def test_the_python_runs(page):
    frame = votes().select("item", "rater", "text", "post", toxic="hate")
    names = {"frame": frame}
    for source in (text for language, text in blocks(page) if language == "python"):
        if "bundle/transformers" in source:
            assert main(["distil", "RUN", *SMALL["distil"], "--out=student"]) == 0
            assert main(["export", "student", "--out=bundle", "--overwrite", "--transformers"]) == 0
        exec(source, names)


@pages_with("yaml", "csv", "json")
@pytest.mark.usefixtures("_in_the_folder")
def test_the_files_are_read(page, cli):
    for language, text in blocks(page):
        if language == "json":
            assert json.loads(text)
        elif language == "csv":
            assert len(pl.read_csv(text.encode())) == text.count("\n") - 1
        elif text.startswith("# actions.yaml"):
            Path("actions.yaml").write_text(text)
            entries = read_target("actions.yaml", None, None, None, None).actions
            assert len(entries) == text.count("\n- ")
        elif language == "yaml" and "source:" in text:
            write_labels(["reply"])
            Path("source.yaml").write_text(text)
            assert load_questions("source.yaml").n_items == 240
        elif language == "yaml":
            shutil.copy("labels.csv", "tickets.csv")
            shutil.copy(ROOT / "configs/method/multi_label.yaml", "my_method.yaml")
            text = text.replace("md_agreement", "simulated:n_items=200")
            text = text.replace("my_package.WeightedVote", "marginal_abuse.aggregation.Snorkel")
            if not re.search("^(methods|extends):", text, re.MULTILINE):  # it is part of a config
                text += "methods: [majority, dawid_skene]\n"
            Path("study.yaml").write_text(text)
            data = [] if text.startswith("data:") else ["labels.csv", "--positive=toxic"]
            result = cli("compare", *data, "--config=study.yaml", *SMALL["compare"])
            assert result.status == 0, (text, result.err)


def test_each_flag_that_a_command_is_shown_with_in_prose_exists(cli):
    helps = {name: cli(name, "--help").out for name in COMMANDS}
    helps |= {name: helps[name] + cli(name, "--help_all").out for name in LIGHTNING}
    shown = rf"`(?:marginal-abuse )?({'|'.join(COMMANDS)}) ([^`\n]*)`"
    found = [(page.name, *m) for page in PAGES for m in re.findall(shown, page.read_text())]
    assert len(found) > 20
    for page, name, rest in found:
        for flag in re.findall(r"--(?:no_)?([\w-]+)(?![\w.-])", rest):
            assert re.search(rf"--{flag}\b", helps[name]), (page, name, flag)
