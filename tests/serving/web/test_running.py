"""Bad requests, slow clients, batching, overload, reloading and stopping."""

import gc
import gzip
import json
import logging
import re
import signal
import socket
import subprocess
import sys
import threading
import time
import urllib.error
import urllib.request
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import httpx
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from marginal_abuse.errors import UserError
from marginal_abuse.files import read_json
from marginal_abuse.migrations import upgraded, version_of
from marginal_abuse.serving import Scorer, serve

ANALYZE = "/v1alpha1/comments:analyze"
SHAPES = {
    "/score": lambda body: body["detail"],
    "/v1/moderations": lambda body: body["error"]["type"] and body["error"]["message"],
    ANALYZE: lambda body: body["error"]["status"] and body["error"]["message"],
    "/predict": lambda body: body["error_type"] and body["error"],
}

# The command line, but after each load of a model it waits for a line of input.
PAUSING = """
import sys
from marginal_abuse.cli import main
from marginal_abuse.serving import server

def pausing(*args, load=server.ready_scorer):
    scorer = load(*args)
    print("loaded", file=sys.stderr)
    input()
    return scorer

server.ready_scorer = pausing
sys.exit(main())
"""


def body_for(path, text):
    return {
        "/score": {"texts": [text]},
        "/v1/moderations": {"input": text},
        "/predict": {"inputs": text},
        ANALYZE: {"comment": {"text": text}, "requestedAttributes": {"TOXICITY": {}}},
    }[path]


def begun(url, body, sent=None, path="/score"):
    """A connection on which `sent` bytes of a request's body have gone out."""
    connection = socket.create_connection(("127.0.0.1", httpx.URL(url).port), timeout=30)
    head = f"POST {path} HTTP/1.1\r\nHost: test\r\nContent-Length: {len(body)}\r\n\r\n"
    connection.sendall(head.encode() + body[:sent])
    return connection


def status_of(connection):
    return int(connection.recv(65536).split()[1])


def long_text(n):
    return f"you fool {n} " * 500


@pytest.fixture
def command():
    """Start `serve` as a process. Its `says` waits for a line of the log, and returns the match."""
    with ExitStack() as stack:

        def start(*options, program=("-m", "marginal_abuse")):
            words = ["sh", "-c", 'ulimit -n 128; exec "$@"', "sh", sys.executable, *program]
            pipes = {"stdin": subprocess.PIPE, "stderr": subprocess.PIPE}
            process = subprocess.Popen([*words, "serve", "--port=0", *options], text=True, **pipes)
            stack.enter_context(process)
            stack.callback(process.kill)
            process.log = ""

            def says(pattern):
                while line := process.stderr.readline():
                    process.log += line
                    if found := re.search(pattern, line):
                        return found[0]
                raise AssertionError(process.log)

            process.says = says
            return process

        yield start


@pytest.fixture
def pool():
    with ThreadPoolExecutor(16) as pool:
        yield pool


@pytest.mark.parametrize("path", SHAPES)
def test_bad_bodies_are_refused_in_the_apis_shape_and_never_quoted(binary, path):
    for content, status, message in [
        (b'{"secret', 400, "not valid JSON"),
        (b"", 400, "must be a JSON object"),
        (b'["secret"]', 400, "must be a JSON object"),
        (b'{"secret": "\xff"}', 400, "UTF-8"),
        (b"[" * 100_000, 400, "nested too deeply"),
        (b"{}", 400, "Field required"),
        (json.dumps(body_for(path, {"secret": 1})), 400, "should be a valid string"),
        (json.dumps(body_for(path, "secret " * 3000)), 400, "21,000 characters.*20,480"),
        (b"secret" * 40_000, 413, "200,000 bytes"),
        (iter([b"secret" * 10_000] * 4), 413, "200,000 bytes"),
    ]:
        found = binary.http.post(path, content=content)
        assert found.status_code == status
        assert re.search(message, SHAPES[path](found.json()))
        assert "secret" not in found.text
    assert "Method Not Allowed" in SHAPES[path](binary.http.get(path).json())
    assert "takes POST at /score" in SHAPES[path](binary.http.post(f"{path}s").json())
    packed = gzip.compress(json.dumps(body_for(path, "a")).encode())
    for encoding, content, status in [
        ("br", packed, 415),
        ("gzip", packed, 200),
        ("gzip", gzip.compress(b" " * 200_001), 413),
        *(("gzip", damaged, 400) for damaged in (b"{}", packed[:-1], packed * 2)),
    ]:
        found = binary.http.post(path, content=content, headers={"content-encoding": encoding})
        assert (found.status_code, found.headers["x-model-id"]) == (status, binary.scorer.model_id)
        assert status != 400 or "gzip" in SHAPES[path](found.json())


def test_any_json_gets_an_answer_or_a_4xx(several):
    names = [
        "texts",
        "input",
        "inputs",
        "contexts",
        "post",
        "comment",
        "text",
        "type",
        "\ud83d",
        "RUDE",
    ]
    names = st.sampled_from([*names, "requestedAttributes", "context", "entries", "clientToken"])
    values = st.recursive(
        st.none() | st.floats() | st.booleans() | names,
        lambda inner: st.lists(inner, max_size=2) | st.dictionaries(names, inner, max_size=2),
        max_leaves=5,
    )

    @given(st.dictionaries(names, values, max_size=2))
    def check(fields):
        for path in SHAPES:
            found = several.http.post(path, content=json.dumps(body_for(path, "a") | fields))
            assert found.status_code in (200, 400)

    check()


def test_odd_but_valid_requests_are_scored(binary):
    probability = binary.scorer.probabilities(["you \ufffd\x00"])[0]
    for path in SHAPES:  # half an emoji, in chunks, labelled as `curl -d` labels it
        body = body_for(path, "you \ud83d\x00") | ({"clientToken": "\ud83d"} if ":" in path else {})
        content, form = json.dumps(body).encode(), "application/x-www-form-urlencoded"
        chunks = iter([content[:9], content[9:]])
        found = binary.http.post(path, content=chunks, headers={"content-type": form})
        assert str(probability) in found.text
    assert binary.score(*["a" * 20_480] * 8).status_code == 200
    assert "has 9 texts, and the limit is 8" in binary.score(*"a" * 9).text


def test_a_client_that_sends_all_before_it_reads_still_learns_why(binary):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with pytest.raises(urllib.error.HTTPError, match="413") as caught:
        opener.open(f"{binary.server.url}/score", b" " * 20_000_000)
    caught.value.close()


def test_stalled_uploads_make_room_for_others(start):
    served, body = start(limits={"max_body_bytes": 100}), b'{"texts": []}'.ljust(100)
    with ExitStack() as stack:
        stalled = [stack.enter_context(begun(served.server.url, body, 99)) for _ in range(34)]
        served.until("requests_total", 2, status="408")
        assert served.score("a" * 80).status_code == 200
        assert [*map(status_of, stalled[:3])] == [408] * 3
        stalled[-1].sendall(body[99:])
        assert status_of(stalled[-1]) == 200
    served.until("requests_total", 30, status="499")

    with ExitStack() as stack:  # no other path needs the key, so none may take up that room
        stalled = [stack.enter_context(begun(served.server.url, body, 99, "/x")) for _ in range(34)]
        assert {*map(status_of, stalled)} == {404}
        assert served.score("a" * 80).status_code == 200


def test_a_client_that_falls_silent_is_cut_off(start):
    server = start(limits={"timeout": 0.5, "keep_alive": 1}).server
    address = "127.0.0.1", httpx.URL(server.url).port
    with begun(server.url, b"{}", 1) as stalled:
        assert status_of(stalled) == 408
    health = b"HEAD /healthz HTTP/1.1\r\nHost: test\r\n\r\n"
    with ExitStack() as stack:
        silent, idle, again = (
            stack.enter_context(socket.create_connection(address, timeout=20)) for _ in range(3)
        )
        for connection in (idle, again):
            connection.sendall(health)
            assert status_of(connection) == 200
        again.sendall(health[:9])
        assert [connection.recv(1) for connection in (silent, idle, again)] == [b""] * 3


def test_a_new_connection_displaces_the_longest_silent_but_none_that_waits(held):
    served = held(max_connections=3)
    url, body = served.server.url, b'{"texts": ["first"]}'
    with ExitStack() as stack:
        waiting = stack.enter_context(begun(url, body))
        assert held.entered.wait(30)
        idle = stack.enter_context(begun(url, b"{}"))
        assert status_of(idle) == 400
        upload = stack.enter_context(begun(url, body, 5))
        assert served.http.get("/healthz").status_code == 200
        while idle.recv(65536):
            pass
        held.gate.set()
        upload.sendall(body[5:])
        assert [status_of(waiting), status_of(upload)] == [200, 200]


def test_clients_share_a_batch_and_a_failure_stays_with_its_request(
    held, pool, caplog, monkeypatch
):
    monkeypatch.setattr(logging.getLogger("marginal_abuse"), "handlers", [caplog.handler])
    served, texts = held(), ["you fool", "bad " + "secret", "good day", "the"]
    expected = Scorer.table_of(served.scorer, [*zip(texts)])["probability"]
    first = pool.submit(served.score, "first")
    assert held.entered.wait(30)
    replies = [pool.submit(served.score, text) for text in texts]
    served.until("queued_texts", 4)
    held.gate.set()
    replies = [reply.result() for reply in [first, *replies]]
    assert [reply.status_code for reply in replies] == [200, 200, 500, 200, 200]
    assert sorted(held.batches[1]) == sorted(texts)
    found = [replies[1 + n].json()["results"][0]["probability"] for n in (0, 2, 3)]
    assert found == pytest.approx(expected[[0, 2, 3]].to_list(), abs=1e-6)
    assert "ValueError" in caplog.text
    assert "secret" not in caplog.text + replies[2].text


def test_a_large_request_keeps_its_order_and_lets_a_small_one_pass(held, pool):
    served, texts = held(), [" ".join(["you", "the"][n % 2 :] * (n % 11)) for n in range(200)]
    large = pool.submit(served.score, *texts)
    assert held.entered.wait(30)
    assert served.score("quick").status_code == 200
    held.gate.set()
    found = [result["score"] for result in large.result().json()["results"]]
    assert len(held.batches) == 4
    assert found == pytest.approx(served.scorer.table(texts, None)["score"].to_list(), abs=1e-6)


def test_long_texts_are_admitted_by_their_size_and_all_answered(held, pool):
    served = held(timeout=300)  # so a queue takes 100 s of work: 100,000 tokens
    model, texts = served.server._server.service.model, [long_text(n) for n in range(8)]
    bundle = model.scorer.bundle
    tokens = len(bundle.tokenizer.encode(texts, bundle.max_length, truncate=False).ids)
    assert sum(model.tokens([(text,) for text in texts])) == pytest.approx(tokens, rel=0.2)
    replies = [pool.submit(served.score, *texts) for _ in range(12)]
    n_accepted = int(100_000 // sum(model.tokens([(text,) for text in texts])))
    assert 1 < n_accepted < 12
    served.until("requests_total", 12 - n_accepted, status="429")
    assert served.score("quick").status_code == 200
    held.gate.set()
    assert [reply.result().status_code for reply in replies].count(200) == n_accepted


def test_explaining_counts_as_more_work_and_stops_when_its_client_goes(held, pool):
    served = held(timeout=6)
    served.scorer.threshold = 0
    body = {"texts": ["you are a fool"] * 8, "explain": True}
    explained = pool.submit(served.http.post, "/score", json=body)
    assert held.entered.wait(30)
    assert served.http.post("/score", json=body).status_code == 429
    assert served.score("quick").status_code == 200
    held.gate.set()
    assert explained.result().status_code == 200
    assert len(held.batches) > 8

    held.gate.clear(), held.entered.clear(), held.batches.clear()
    with begun(served.server.url, json.dumps(body).encode()):
        assert held.entered.wait(30)
    served.until("requests_total", 1, status="499")
    held.gate.set()
    assert served.score("last").status_code == 200
    assert held.batches == [body["texts"], ["last"]]


def test_a_full_queue_refuses_and_a_vanished_client_leaves_it(held, pool):
    served = held(max_queue=3)
    accepted = [pool.submit(served.score, "first")]
    assert held.entered.wait(30)
    with begun(served.server.url, b'{"texts": ["gone", "gone", "gone"]}'):
        served.until("queued_texts", 3)
        for path, message in SHAPES.items():
            found = served.http.post(path, json=body_for(path, "a"))
            assert (found.status_code, found.headers["retry-after"]) == (429, "1")
            assert "queue is full" in message(found.json())
        assert served.http.get("/healthz").status_code == 200
    served.until("queued_texts", 0)
    accepted.append(pool.submit(served.score, "a", "b", "c"))
    served.until("queued_texts", 3)
    held.gate.set()
    assert [reply.result().status_code for reply in accepted] == [200, 200]
    assert held.batches == [["first"], ["a", "b", "c"]]


def test_a_request_that_waits_too_long_gets_503_but_one_that_has_begun_is_finished(held):
    served = held(timeout=0.5)
    with begun(served.server.url, b'{"texts": ["first"]}') as first:  # in one piece, so no 408
        assert held.entered.wait(30)
        with begun(served.server.url, b'{"texts": ["second"]}') as second:
            assert status_of(second) == 503
        held.gate.set()
        assert status_of(first) == 200
    assert (served.metric("queued_texts"), held.batches) == (0, [["first"]])


def test_a_request_is_answered_by_one_model_which_is_then_freed(held, edited, pool):
    served = held(edited("bundle", threshold=0))
    old = weakref.ref(served.server._server.service.model.scorer)
    ids = [
        served.score("quick").json()["model"],
        Scorer.load(edited("bundle", threshold=1)).model_id,
    ]
    with httpx.Client(trust_env=False, verify=False) as idle:
        assert idle.get(f"{served.server.url}/healthz").json()["model"] == ids[0] != ids[1]
        body = {"texts": ["you fool"] * 100}
        before = pool.submit(served.http.post, "/score", json=body)
        assert held.entered.wait(30)
        reloaded = pool.submit(served.server.reload)
        served.until("info", 1, model=ids[1])
        after = pool.submit(served.score, "you fool")
        held.gate.set()
        for reply, model, flagged in zip((before, after), ids, (True, False), strict=True):
            assert reply.result().json()["model"] == reply.result().headers["x-model-id"] == model
            assert {each["flagged"] for each in reply.result().json()["results"]} == {flagged}
        assert (reloaded.result(30), old()) == (ids[1], None)
    assert (served.metric("reloads_total", outcome="ok"), served.metric("threshold")) == (1, 1)


def test_a_bad_new_bundle_leaves_the_old_one_serving(start, edited, binary):
    served = start(scorer=edited("bundle"))
    before = served.score("you fool").json()
    cases = [
        ("v1", {"files": {"head.safetensors": "0"}}, "damaged"),
        ("v1", {"verdict": "unfit"}, "unfit"),
        ("v1", {"subject": "hate"}, "not answer 'TOXICITY', 'harassment'"),
        ("v1", {"threshold": None}, "not answer '/v1/moderations', 'flagged'"),
        ("v2", {}, "reads 'post', and clients send none"),
    ]
    for version, values, message in cases:
        edited("bundle", version, **values)
        with pytest.raises(UserError, match=message):
            served.server.reload()
        assert served.score("you fool").json() == before
    assert served.metric("reloads_total", outcome="failed") == len(cases)
    with pytest.raises(UserError, match="given a path"):
        binary.server.reload()


def test_an_unfit_decision_flags_nothing_unless_asked_to(cli, start, edited, released):
    remove, _ = read_json(released("v7") / "bundle.json")["actions"]
    result = cli("serve", edited("a", "v7", actions=[remove]), "--port=0")
    assert (result.status, "unfit to ship" in result.err) == (2, True)
    assert start(scorer=edited("a", "v7", actions=[remove]), allow_unfit=True).score("a").is_success

    stored = json.loads((released("v2") / "bundle.json").read_text())["questions"]
    stored["rude"]["threshold"] = stored["severity"]["views"]["at_least_1"]["threshold"] = 0
    latest = upgraded("bundle", read_json(edited("b", "v2", questions=stored) / "bundle.json"), "")
    bundle = edited("b", "v2", **latest | version_of("bundle") | {"unfit": ["rude"]})
    for allow_unfit in (False, True):
        served = start(scorer=bundle, allow_unfit=allow_unfit)
        found = served.http.post("/score", json={"texts": ["a"], "contexts": [""]}).json()
        (row,) = found["results"]
        assert (row["rude.flagged"], row["severity.at_least_1.flagged"]) == (allow_unfit, True)


def test_a_fit_action_is_served_beside_an_unfit_one_and_no_reload_mutes_it(start, edited, released):
    remove, review = read_json(released("v7") / "bundle.json")["actions"]
    review["threshold"] = 0
    values = {"threshold": 0, "subject": None, "actions": [remove, review]}
    served = start(scorer=edited("bundle", "v7", **values))
    (row,) = served.score("a").json()["results"]
    assert (row["flagged"], row["action"]) == (False, "review")
    refused = served.http.post("/v1/moderations", json={"input": "a"})
    assert (refused.status_code, "--allow_unfit" in refused.text) == (400, True)
    assert not re.search(r"(?m) (\+Inf|NaN)$", served.http.get("/metrics").text)

    fit = values | {"unfit": [], "actions": [remove | {"verdict": review["verdict"]}, review]}
    edited("bundle", "v7", **fit)
    served.server.reload()
    edited("bundle", "v7", **values)
    with pytest.raises(UserError, match="not answer '/v1/moderations', 'flagged', 'remove',"):
        served.server.reload()
    assert served.score("a").json()["results"][0]["action"] == "remove"


def test_a_browser_and_a_client_that_offers_http2_are_answered_quietly(start, caplog):
    headers = {"origin": "https://a.example", "connection": "upgrade", "upgrade": "h2c"}
    reply = start(cors_origins="https://a.example/").http.get("/healthz", headers=headers)
    assert reply.headers["access-control-allow-origin"] == "https://a.example"
    assert "upgrade" not in caplog.text


def test_metrics_give_the_share_flagged_and_the_distribution(start, released):
    texts = ["you fool", "good day", "the", "a", "so rude"]
    probabilities = Scorer.load(released("v1")).probabilities(texts)
    served = start(scorer=Scorer.load(released("v1"), threshold=np.sort(probabilities)[2:4].mean()))
    served.score(*texts[:2]), served.score(*texts[2:]), served.http.get("/secret")
    assert (served.metric("flagged_total"), served.metric("texts_total")) == (2, 5)
    assert served.metric("flagged_share") == 0.4
    assert served.metric("probability_sum") == pytest.approx(probabilities.sum(), abs=1e-5)
    for edge in (0.05, 0.3, 0.5, 1.0):
        assert served.metric("probability_bucket", le=str(edge)) == (probabilities <= edge).sum()
    assert served.metric("requests_total", route="/score", status="200") == 2
    assert served.metric("requests_total", route="other", status="404") == 1


def test_the_command_reloads_outlasts_idle_connections_and_drains(command, edited, tmp_path):
    folders = [edited(f"v{n}", threshold=n / 4) for n in range(3)]
    (link := tmp_path / "live").symlink_to(folders[0])
    process = command(link, "--drain=60", "--cors_origins=*", program=["-c", PAUSING])

    def switch(folder):
        (tmp_path / "next").symlink_to(folder)
        (tmp_path / "next").replace(link)
        process.send_signal(signal.SIGHUP)

    for folder in [*folders[1:], None]:  # during the start, and during the reload that this brings
        process.says("loaded")
        if folder:
            switch(folder)
        print(file=process.stdin, flush=True)
    process.says(f"Serving the model {(model := Scorer.load(folders[2]).model_id)}")
    url = re.search(r"http://127.0.0.1:\d+", process.log)[0]
    with ExitStack() as stack:
        for _ in range(200):  # more than it has files for
            stack.enter_context(socket.create_connection(("127.0.0.1", httpx.URL(url).port), 30))
        http = httpx.Client(base_url=url, timeout=20, trust_env=False, verify=False)
        stack.enter_context(http)
        assert http.get("/healthz").json() == {"status": "ok", "model": model}
        switch(tmp_path / "nowhere")
        process.says(f"Still serving {model}. There is no folder")

        process.send_signal(signal.SIGTERM)
        process.says("Stopping")
        while (health := http.get("/healthz")).status_code == 200:
            time.sleep(0.01)
        assert (health.status_code, health.json()["status"]) == (503, "draining")
        reply = http.post("/predict", json={"inputs": "a"}, headers={"origin": "https://a.example"})
        assert (reply.status_code, reply.headers["connection"]) == (200, "close")
        assert reply.headers["access-control-allow-origin"] == "*"
    process.send_signal(signal.SIGTERM)
    assert process.wait(30) == -signal.SIGTERM
    assert "Traceback" not in process.log + process.stderr.read()


def test_the_command_answers_what_it_accepted_before_sigterm(command, released):
    process = command(
        released("v1"), "--attributes=INSULT,THREAT", "--max_texts=300", "--drain=0.1"
    )
    url = process.says(r"http://127.0.0.1:\d+")
    with ExitStack() as stack:
        body = json.dumps({"texts": ["a secret"] * 300}).encode()
        unfinished = stack.enter_context(begun(url, body, 50))
        queued = [stack.enter_context(begun(url, body)) for _ in range(3)]
        assert status_of(queued.pop(0)) == 200
        process.send_signal(signal.SIGTERM)
        with pytest.raises(ConnectionError):  # noqa: PT012
            for _ in range(3000):
                with begun(url, b"{}") as probe:
                    probe.recv(1)
        unfinished.sendall(body[50:])
        assert [*map(status_of, [unfinished, *queued])] == [200] * 3
        assert process.wait(30) == 0
    log = process.log + process.stderr.read()
    assert "answers INSULT, THREAT" in log
    assert not re.search("secret|Traceback|warning", log)


def test_a_client_that_connected_before_the_stop_may_still_send(start, pool, monkeypatch):
    monkeypatch.setattr("marginal_abuse.serving.web.app._NOTICE_SECONDS", 60)
    server = start().server
    address = "127.0.0.1", httpx.URL(server.url).port
    with socket.create_connection(address, timeout=30) as early:
        stopped = pool.submit(server.stop)
        with pytest.raises(ConnectionError):  # noqa: PT012
            for _ in range(600):
                socket.create_connection(address, timeout=30).close()
                time.sleep(0.05)
        early.sendall(b"GET /healthz HTTP/1.1\r\nHost: test\r\n\r\n")
        assert status_of(early) == 200
    server._server.force_exit = True  # cuts the notice short
    stopped.result(30)


@pytest.mark.parametrize("version", ["v1", "v2"])
def test_a_stopped_server_leaves_no_thread_and_frees_its_model(released, version):
    threads, scorer = set(threading.enumerate()), Scorer.load(released(version))
    body = json.dumps({"texts": ["a"], "contexts": [""] if scorer.context else None}).encode()
    with serve(scorer, port=0) as server, begun(server.url, body) as sent:
        assert status_of(sent) == 200
        with pytest.raises(UserError, match="Cannot listen"):
            serve(scorer, port=httpx.URL(server.url).port)
    model = weakref.ref(scorer)
    del scorer
    gc.collect()
    assert (model(), set(threading.enumerate()) - threads) == (None, set())


def test_an_open_address_needs_a_key_or_no_key(cli, released, monkeypatch):
    def listen(address, family):
        raise OSError(f"it was about to listen at {address[0]}")

    monkeypatch.setattr(socket, "create_server", listen)
    words = "serve", released("v1"), "--port=0"
    for host in ("0.0.0.0", "::", "0"):
        result = cli(*words, f"--host={host}")
        assert (result.status, "pass --no_key" in result.err) == (2, True)
    assert "about to listen at 127." in cli(*words, "--host=localhost").err
    assert "about to listen at 0.0.0.0" in cli(*words, "--host=0.0.0.0", "--no_key").err
    monkeypatch.setenv("MARGINAL_ABUSE_API_KEY", "sesame")
    assert "about to listen at 0.0.0.0" in cli(*words, "--host=0.0.0.0").err


def test_bad_settings_are_named(cli, binary, released, monkeypatch):
    for options, message in [
        ([f"--port={httpx.URL(binary.server.url).port}"], "Cannot listen on 127.0.0.1"),
        (["--port=70000"], "port from 0 to 65535"),
        (["--port=0", "--drain=-1"], "drain must be"),
        (["--port=0", "--max_queue=0"], "max_queue must be a number above 0"),
        (["--port=0", "--categories={hate: slur}"], "does not have"),
        (
            ["--port=0", "--threshold={hate:0.5}"],
            "--threshold cannot be '{hate:0.5}'. Put a space after",
        ),
    ]:
        result = cli("serve", released("v1"), *options)
        assert (result.status, message in result.err) == (2, True), result.err
    monkeypatch.setenv("MARGINAL_ABUSE_API_KEY", "")
    assert "not empty" in cli("serve", released("v1"), "--port=0").err
    monkeypatch.setattr("marginal_abuse.serving.server.find_spec", lambda name: None)
    assert "marginal-abuse[serve]" in cli("serve", released("v1"), "--port=0").err
