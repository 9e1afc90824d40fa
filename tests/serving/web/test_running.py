"""Bad requests, slow clients, batching, overload and stopping."""

import gc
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
from marginal_abuse.serving import Scorer, serve

ANALYZE = "/v1alpha1/comments:analyze"
SHAPES = {
    "/score": lambda body: body["detail"],
    "/v1/moderations": lambda body: body["error"]["type"] and body["error"]["message"],
    ANALYZE: lambda body: body["error"]["status"] and body["error"]["message"],
}


def body_for(path, text):
    return {
        "/score": {"texts": [text]},
        "/v1/moderations": {"input": text},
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
    assert binary.http.post(path, headers={"content-encoding": "gzip"}).status_code == 415


def test_any_json_gets_an_answer_or_a_4xx(several):
    names = ["texts", "input", "contexts", "post", "comment", "text", "type", "\ud83d", "RUDE"]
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


def test_stalled_uploads_hold_bounded_memory(start):
    served, body = start(limits={"max_body_bytes": 100}), b'{"texts": []}'.ljust(100)
    with ExitStack() as stack:
        stalled = [stack.enter_context(begun(served.server.url, body, 99)) for _ in range(34)]
        served.until("requests_total", 2, status="429")
    served.until("requests_total", 32, status="499")
    assert served.score("a" * 80).status_code == 200

    with ExitStack() as stack:  # no other path needs the key, so none may take up that room
        stalled = [stack.enter_context(begun(served.server.url, body, 99, "/x")) for _ in range(34)]
        assert {*map(status_of, stalled)} == {404}
        assert served.score("a" * 80).status_code == 200


def test_a_stalled_upload_times_out(start):
    with begun(start(limits={"timeout": 0.1}).server.url, b"{}", 1) as stalled:
        assert status_of(stalled) == 408


def test_clients_share_a_batch_and_a_failure_stays_with_its_request(
    held, pool, caplog, monkeypatch
):
    monkeypatch.setattr(logging.getLogger("marginal_abuse"), "handlers", [caplog.handler])
    served, texts = held(), ["you fool", "bad " + "secret", "good day", "the"]
    expected = served.scorer.__class__.table(served.scorer, texts)["probability"]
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
    served, texts = held(), [" ".join(["you", "the"][n % 2 :] * (n % 7)) for n in range(200)]
    large = pool.submit(served.score, *texts)
    assert held.entered.wait(30)
    small = pool.submit(served.score, "small")
    served.until("queued_texts", 200 - len(held.batches[0]) + 1)
    held.gate.set()
    assert small.result().status_code == 200
    found = [result["score"] for result in large.result().json()["results"]]
    assert ("small" in held.batches[1], len(held.batches)) == (True, 4)
    assert found == pytest.approx(served.scorer.table(texts, None)["score"].to_list(), abs=1e-6)


def test_explaining_takes_turns_and_stops_when_its_client_goes(held, pool):
    served = held()
    served.scorer.threshold = 0
    body = {"texts": ["you are a fool"] * 8, "explain": True}
    explained = pool.submit(served.http.post, "/score", json=body)
    assert held.entered.wait(30)
    small = pool.submit(served.score, "small")
    served.until("queued_texts", 1)
    held.gate.set()
    assert (small.result().status_code, explained.result().status_code) == (200, 200)
    assert "small" in held.batches[1]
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


def test_a_request_that_waits_too_long_gets_503(held):
    served = held(timeout=0.5)
    with begun(served.server.url, b'{"texts": ["first"]}') as first:  # in one piece, so no 408
        assert held.entered.wait(30)
        with begun(served.server.url, b'{"texts": ["second"]}') as second:
            assert [status_of(first), status_of(second)] == [503, 503]
    held.gate.set()
    served.until("texts_total", 1)
    assert (served.metric("queued_texts"), held.batches) == (0, [["first"]])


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


def test_the_command_answers_what_it_accepted_before_sigterm(released):
    command = [sys.executable, "-m", "marginal_abuse", "serve", released("v1"), "--port=0"]
    command += ["--attributes=INSULT,THREAT", "--max_texts=300"]
    with ExitStack() as stack:
        process = stack.enter_context(subprocess.Popen(command, stderr=subprocess.PIPE, text=True))
        stack.callback(process.kill)
        log = ""
        while not (found := re.search(r"http://127.0.0.1:\d+", log)):
            log += (line := process.stderr.readline())
            assert line, log
        body = json.dumps({"texts": ["a secret"] * 300}).encode()
        unfinished = stack.enter_context(begun(found[0], body, 50))
        queued = [stack.enter_context(begun(found[0], body)) for _ in range(3)]
        assert status_of(queued.pop(0)) == 200
        process.send_signal(signal.SIGTERM)
        with pytest.raises(ConnectionError):  # noqa: PT012
            for _ in range(3000):
                with begun(found[0], b"{}") as probe:
                    probe.recv(1)
        unfinished.sendall(body[50:])
        assert [*map(status_of, [unfinished, *queued])] == [200] * 3
        assert process.wait(30) == 0
        log += process.stderr.read()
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
    body = json.dumps(body_for("/v1/moderations", "a")).encode()
    with serve(scorer, port=0) as server, begun(server.url, body, path="/v1/moderations") as sent:
        assert status_of(sent) == 200
        with pytest.raises(UserError, match="Cannot listen"):
            serve(scorer, port=httpx.URL(server.url).port)
    model = weakref.ref(scorer)
    del scorer
    gc.collect()
    assert (model(), set(threading.enumerate()) - threads) == (None, set())


def test_bad_settings_are_named(cli, binary, released, monkeypatch):
    for options, message in [
        ([f"--port={httpx.URL(binary.server.url).port}"], "Cannot listen on 127.0.0.1"),
        (["--port=70000"], "port from 0 to 65535"),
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
