import gc
import os
import shutil
from pathlib import Path
from typing import NamedTuple

import pytest
from hypothesis import settings

from marginal_abuse.cli import main

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")

gc.set_threshold(50_000)  # with torch loaded, the usual 700 spends a twentieth of the time there

ROOT = Path(__file__).parent.parent
os.environ["MARGINAL_ABUSE_OFFLINE"] = "1"  # or `evaluate` would fetch HateCheck
if data := os.environ.get("MARGINAL_ABUSE_DATA"):  # tests change folder
    os.environ["MARGINAL_ABUSE_DATA"] = str(Path(data).resolve())


class Result(NamedTuple):
    status: int
    out: str
    err: str


def pytest_collection_modifyitems(items):
    """Put the folders of quick tests last, so that no worker ends long after the others."""
    items.sort(key=lambda item: item.path.parent.name in ("aggregation", "data", "tasks"))


@pytest.fixture(scope="session", autouse=True)
def _own_cache(tmp_path_factory):
    os.environ["MARGINAL_ABUSE_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture
def cli(capsys):
    """Run the real command line in this process: `cli("aggregate", path)`."""

    def run(*args):
        capsys.readouterr()
        try:
            status = main([str(arg) for arg in args])
        except SystemExit as stop:
            status = stop.code or 0
        return Result(status, *capsys.readouterr())

    return run


@pytest.fixture(scope="session")
def real_data():
    """The folder of public data sets. Tests that need it skip without it."""
    folder = Path(os.environ.get("MARGINAL_ABUSE_DATA", ""))
    if not (folder / "md_agreement").is_dir() or not (folder / "gold").is_dir():
        pytest.skip("MARGINAL_ABUSE_DATA does not hold the public data sets")
    return folder


@pytest.fixture
def open_page():
    """Open an HTML file in headless Chromium; fail on script errors and network requests."""
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if not chromium:
        pytest.skip("Chromium is not on PATH")
    from playwright.sync_api import sync_playwright

    problems = []

    def block(route):
        problems.append(f"request for {route.request.url}")
        route.abort()

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=chromium, args=["--disable-gpu", "--disable-quic"]
        )

        def visit(path, width=1280, height=800):
            page = browser.new_page(viewport={"width": width, "height": height})
            page.on("pageerror", lambda error: problems.append(str(error)))
            page.on("dialog", lambda dialog: (problems.append("a dialog"), dialog.dismiss()))
            page.route(lambda url: url.startswith("http"), block)
            page.goto(Path(path).resolve().as_uri())
            return page

        yield visit
        browser.close()
    assert not problems


@pytest.fixture
def encoder_folder(tmp_path):
    """Save a tiny random Hugging Face model of some type, with a tokenizer of letters."""

    def make(model_type, dtype=None, **settings):
        import torch
        from transformers import AutoConfig, AutoModel, BertTokenizer

        letters = "abcdefghijklmnopqrstuvwxyz"
        words = [
            "[PAD]",
            "[UNK]",
            "[CLS]",
            "[SEP]",
            "[MASK]",
            *letters,
            *(f"##{c}" for c in letters),
        ]
        sizes = {"vocab_size": len(words), "hidden_size": 16, "num_attention_heads": 2}
        sizes |= {"num_hidden_layers": 2, "intermediate_size": 24, "max_position_embeddings": 66}
        config = AutoConfig.for_model(model_type, pad_token_id=0, **sizes | settings)
        torch.manual_seed(0)
        folder = tmp_path / model_type
        AutoModel.from_config(config).to(dtype).save_pretrained(folder)
        BertTokenizer(vocab={word: i for i, word in enumerate(words)}).save_pretrained(folder)
        return folder

    return make
