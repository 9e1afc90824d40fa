"""The README, the tutorial, the notebook and the plug-ins work from start to end, as printed.

test_examples.py runs or parses each example of the other pages.
"""

import json
import os
import re
import shlex
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import urlopen

import numpy as np
import polars as pl
import pytest

from marginal_abuse.data import load, simulate
from marginal_abuse.data.datasets import DATA_SETS
from marginal_abuse.evaluation import Predictions
from marginal_abuse.serving import Scorer

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
TUTORIAL, EXPORT, TRAFFIC = "docs/tutorial.md", "ConvAbuseEMNLPfull.csv", "test_suite_cases.csv"
# A virtual environment with the package installed, to run the tutorial in place of this checkout.
INSTALLED = os.environ.get("MARGINAL_ABUSE_INSTALLED")
PROGRAM = [f"{INSTALLED}/bin/marginal-abuse"] if INSTALLED else [sys.executable, ROOT / "main.py"]
SMALL = {  # no download, and seconds to train
    "build": ["--encoders=[scratch]", "--minutes=0.1"],
    "compare": ["--encoder=scratch", "--dry-run"],
}


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def commands(page, program="marginal-abuse"):
    lines = "".join(blocks(page, "bash")).replace("\\\n", " ").splitlines()
    return [shlex.split(line, comments=True)[1:] for line in lines if line.startswith(program)]


def simulated_votes():
    votes = simulate(n_items=400, n_raters=8, prevalence=0.45).annotations
    return votes.items.select("item", "text")[votes.item_index].with_columns(
        rater=votes.rater_index, label=votes.label_index
    )


def write_export():
    """Simulated votes in the tutorial's columns, with texts so plain that a tiny model learns."""
    votes = simulated_votes()
    grade = pl.col("label") * -2 + 1 - pl.col("rater") % (2 + pl.col("label"))
    abusive = pl.col("label").mean().over("item") >= 0.5
    votes.select(
        annotator_id="rater",
        conv_id="item",
        **{name: pl.lit("Go on.") for name in ("prev_agent", "prev_user", "agent")},
        user=pl.when(abusive).then(pl.lit("you useless idiot ")).otherwise(pl.lit("thanks "))
        + pl.col("text"),
        **{f"is_abuse.{k}": (grade == k).cast(int) for k in (1, 0, -1, -2, -3)},
    ).write_csv(EXPORT)


def write_traffic():
    """Simulated texts in HateCheck's columns, whose abuse has words that the model never met."""
    texts = simulate(n_items=400, seed=1).annotations.items["text"]
    cases = pl.DataFrame({"text": texts}).with_row_index("case_id")
    hateful = pl.col("case_id") % 2 == 0
    cases.select(
        "case_id",
        test_case="thanks " + pl.col("text"),
        label_gold=pl.when(hateful).then(pl.lit("hateful")).otherwise(pl.lit("non-hateful")),
    ).write_csv(TRAFFIC)


@contextmanager
def served(command):
    """Start the server on a free port, and yield its address."""
    with subprocess.Popen(
        [*PROGRAM, *command, "--port=0"], stderr=subprocess.PIPE, text=True
    ) as server:
        try:
            log = ""
            while not (found := re.search(r"http://127\.0\.0\.1:\d+", log)):
                log += (line := server.stderr.readline())
                assert line, log
            yield found[0]
        finally:
            server.terminate()


def post(url, body):
    with urlopen(url, body.encode(), timeout=60) as response:
        return json.load(response)


@pytest.fixture(autouse=True)
def _in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)


@pytest.fixture
def run(cli, monkeypatch):
    """Run a page's command at a small size, and return what it prints."""
    if INSTALLED:
        monkeypatch.delenv("PYTHONPATH", raising=False)
        where = [f"{INSTALLED}/bin/python", "-c", "import marginal_abuse as m; print(m.__file__)"]
        assert subprocess.check_output(where, text=True).startswith(INSTALLED)

    def run(command):
        command = [*command, *SMALL.get(command[0], [])]
        if INSTALLED:
            return subprocess.check_output([*PROGRAM, *command], text=True)
        result = cli(*command)
        assert result.status == 0, (command, result.err)
        return result.out

    return run


def test_the_readmes_commands(run, cli):
    names = pl.col("label").replace_strict({0: "fine", 1: "toxic"})
    simulated_votes().with_columns(names).write_csv("labels.csv")
    for command in commands("README.md"):
        if command[0] == "serve":
            with served(command) as url:
                answer = post(f"{url}/score", '{"texts": ["hello there"]}')
        else:
            run(command)
    assert 0 < answer["results"][0]["probability"] < 1
    assert answer["results"][0]["action"] in ("remove", "allow")
    assert Path("model/report.html").exists()
    [(_, *fit)] = commands("README.md", "python main.py")  # its data and encoder are downloads
    assert "MultiTask" in cli(*fit, "--print_config").out


def test_the_tutorial_goes_from_the_export_to_a_monitored_server(run):
    write_export()
    write_traffic()
    for name, language in (("labels.yaml", "yaml"), ("new.csv", "csv")):
        Path(name).write_text(*blocks(TUTORIAL, language))
    build, score, serve, draw, answer = commands(TUTORIAL)
    run(build)
    assert Path("model/report.html").exists()

    scores = pl.read_csv(run(score).encode())
    assert scores["item"].to_list() == ["a", "b"]
    assert scores["action"].to_list() == ["allow", "remove"]
    assert scores["reason"].is_null().to_list() == [True, False]
    assert ",".join(scores.columns) in (ROOT / TUTORIAL).read_text()

    _, (address, _, body), _ = commands(TUTORIAL, "curl")
    assert str(urlsplit(address).port) == serve[-1]
    with served(serve) as url:
        answers = pl.DataFrame(post(url + urlsplit(address).path, body)["results"])
    assert answers["action"].equals(scores["action"])
    np.testing.assert_allclose(answers["probability"], scores["probability"], atol=1e-5)

    run(draw)
    assert len(pl.read_csv("watch/to_label.csv")) == 300
    run(answer)
    watched = json.loads(Path("watch/monitor.json").read_text())
    assert watched["verdict"]["status"] == "retrain"
    assert watched["prevalence"]["low"] < 0.5 < watched["prevalence"]["high"]


def test_the_tutorial_reads_the_real_files_as_it_says(real_data):
    export, _, traffic = commands(TUTORIAL, "curl")
    assert export == ["-O", f"{DATA_SETS['convabuse_full'].url}/{EXPORT}"]
    assert traffic == ["-O", f"{DATA_SETS['hatecheck'].url}/{TRAFFIC}"]
    Path(EXPORT).symlink_to(real_data / "convabuse_full" / EXPORT)
    Path("labels.yaml").write_text(*blocks(TUTORIAL, "yaml"))
    votes = load("labels.yaml")
    read = f"Read {votes.n_votes:,} votes by {votes.n_raters} raters on {votes.n_items:,} items."
    assert read in (ROOT / TUTORIAL).read_text()
    cases = pl.read_csv(real_data / "hatecheck" / TRAFFIC, infer_schema=False)
    assert {"case_id", "test_case"} < {*cases.columns}
    assert set(cases["label_gold"]) == {"hateful", "non-hateful"}


def test_a_notebook_goes_from_a_pandas_frame_to_scores_with_no_flags(capsys):
    cells, names = blocks("docs/python-api.md", "python"), {}
    assert "--" not in "".join(cells)
    for cell in cells:
        exec(cell, names)
    assert "test_pr_auc" in capsys.readouterr().out
    assert len(names["checked"].raters) == 8
    assert names["study"].table["method"].to_list() == ["majority", "shared_rater"]
    scores, threshold = names["scores"], Scorer.load("model").threshold
    assert scores["flagged"].equals(scores["probability"] >= threshold)
    assert 0 < scores["flagged"].sum() < len(scores) == 20
    assert names["evaluation"].summary["against"]["status"] in ("better", "worse", "unclear")
    for name in ("built", "checked", "study", "evaluation", "run"):
        assert len(repr(names[name])) < 2500


def test_the_example_method_and_aggregator_work_in_fit_and_compare(cli):
    page = "docs/contributing.md"
    for source in blocks(page, "python") + blocks(page, "yaml"):
        assert len(source.splitlines()) < 30
        Path(source.split()[1]).write_text(source)
    Path("votes.csv").write_text("item,rater,label\na,x,1\na,y,0\na,z,0\nb,x,0\nb,y,0\n")
    method, aggregate, aggregator, compare = commands(page)
    assert pl.read_csv(cli(*aggregate).out.encode())["label"].to_list() == [1, 0]
    for fit, name in ((method, "Brier"), (aggregator, "AtLeast")):
        checkpoint = Path(cli(*fit, "--trainer.max_steps=3").out.strip())
        assert cli("test", "--ckpt_path", checkpoint).status == 0
        assert (
            name
            in Predictions.load(checkpoint.parent / "test/predictions.parquet").metadata["method"]
        )
    program = [sys.executable, "-m", "marginal_abuse"]  # its workers must import the plug-ins too
    subprocess.run(
        [*program, *compare, "--folds=0", "--seeds=1", "--trainer.max_steps=3"], check=True
    )
    results = pl.read_csv("runs/compare/results.csv")
    assert results["method"].to_list() == ["majority", "brier", "at_least"]
    assert results["test_cross_entropy"].n_unique() == 3


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_headings_that_exist(page):
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / (name or page.name)
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
