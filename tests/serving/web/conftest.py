"""Real servers on loopback, for the released bundles: v1 has one yes/no question, and v2 has a
yes/no question, grades, classes and a context."""

import json
import shutil
import threading
import time
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

from marginal_abuse.serving import Limits, Scorer, Server, serve

RELEASED = Path(__file__).parents[2] / "compatibility"


class Served(NamedTuple):
    server: Server
    http: httpx.Client
    scorer: Scorer
    stack: ExitStack  # closes its clients, and then the server

    def score(self, *texts):
        return self.http.post("/score", json={"texts": texts})

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        return sum(
            sample.value
            for family in families
            for sample in family.samples
            if sample.name == f"marginal_abuse_{name}" and labels.items() <= sample.labels.items()
        )

    def until(self, name, value, **labels):
        deadline = time.monotonic() + 30
        while self.metric(name, **labels) != value:
            assert time.monotonic() < deadline, f"{name} never became {value}"
            time.sleep(0.01)


def _start(stack, version="v1", scorer=None, limits=None, **settings):
    scorer = scorer or Scorer.load(RELEASED / version / "bundle")
    server = stack.enter_context(serve(scorer, port=0, limits=Limits(**limits or {}), **settings))
    http = httpx.Client(base_url=server.url, timeout=30, trust_env=False, verify=False)
    return Served(server, stack.enter_context(http), scorer, stack)


@pytest.fixture(scope="session")
def released():
    return lambda version: RELEASED / version / "bundle"


@pytest.fixture
def edited(tmp_path):
    """Copy a released bundle over a folder, with other values in its manifest."""

    def write(name, version="v1", **values):
        folder = shutil.copytree(RELEASED / version / "bundle", tmp_path / name, dirs_exist_ok=True)
        manifest = folder / "bundle.json"
        manifest.write_text(json.dumps(json.loads(manifest.read_text()) | values))
        return folder

    return write


@pytest.fixture
def start():
    with ExitStack() as stack:
        yield lambda *args, **settings: _start(stack, *args, **settings)


@pytest.fixture(scope="module")
def binary():
    with ExitStack() as stack:
        yield _start(stack, limits={"max_body_bytes": 200_000, "max_texts": 8})


@pytest.fixture(scope="module")
def several():
    with ExitStack() as stack:
        yield _start(stack, "v2", categories={"harassment": "rude", "severity": "severity"})


@pytest.fixture
def held(start):
    """A server whose model waits for `gate` to open, and records its batches.

    It fails on "bad", and does not wait on "quick". It seems to take a millisecond for a token.
    """
    gate, entered, batches = threading.Event(), threading.Event(), []

    def begin(scorer=None, **limits):
        served = start(scorer=scorer, limits=limits)
        model = served.server._server.service.model
        model.token_seconds = 1e-3

        def table_of(rows, real=model.scorer.table_of):
            texts = [text for (text,) in rows]
            if texts != ["quick"]:
                batches.append(texts)
                entered.set()
                assert gate.wait(30)
            if bad := [text for text in texts if text.startswith("bad")]:
                raise ValueError(bad)
            return real(rows)

        model.scorer.table_of = table_of
        return served

    begin.gate, begin.entered, begin.batches = gate, entered, batches
    yield begin
    gate.set()
