"""`serve` against a plain FastAPI route around transformers' pipeline; then overloads and signals.

The bundle comes from `marginal-abuse export RUN --out BUNDLE --int8`. Each of 32 clients sends one
of the run's test texts, waits for the reply, and sends the next. The plain route is a `def`, which
FastAPI runs on a pool of threads, or an `async def`, which takes one request at a time. The servers
take turns on the same core, on loopback, and the clients keep to the other cores.

A server with the default limits then meets four trials: `overload`, `long_texts`, `reload` and
`terminate`. This needs Linux, and exits with status 1 if an accepted request goes unanswered.
"""

import asyncio
import inspect
import itertools
import json
import os
import random
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import ExitStack
from pathlib import Path

import aiohttp
import numpy as np
import polars as pl
import psutil

from benchmarks.harness import ONE_THREAD, PROGRAM, command_line, peak_bytes, print_table
from benchmarks.speed import plain_pipeline

CLIENTS, ROUNDS = 32, 3
# A script of its own, so that the plain server's memory holds nothing that only we import.
PLAIN_SERVER = """
import json, pathlib, sys, fastapi, safetensors.torch, transformers, uvicorn
{source}
app, pipeline = fastapi.FastAPI(), plain_pipeline(pathlib.Path(sys.argv[1]))

@app.post("/score")
{keyword} score(texts: list[str] = fastapi.Body(embed=True)):
    return dict(results=[dict(score=score) for score in pipeline(texts)])

uvicorn.run(app, host="127.0.0.1", port=int(sys.argv[-1]), log_level="warning")
"""


def plain_server(keyword):
    source = inspect.getsource(plain_pipeline)
    return [sys.executable, "-c", PLAIN_SERVER.format(source=source, keyword=keyword)]


SERVERS = {
    "plain route": plain_server("def"),
    "plain route, one at a time": plain_server("async def"),
    "serve, float32": [*PROGRAM, "serve", "--long_texts=truncate", "--backend=onnx"],
    "serve": [*PROGRAM, "serve", "--long_texts=truncate"],
}


class Server:
    """A server's process, and what its clients saw."""

    def __init__(self, stack, command, bundle, core):
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        command = ["taskset", "-c", str(core), *command, bundle, "--port", str(port)]
        self.process = stack.enter_context(subprocess.Popen(command, env=os.environ | ONE_THREAD))
        stack.callback(self.process.kill)
        self.url = f"http://127.0.0.1:{port}"
        self.waits, self.seconds, self.largest_error = [], 0, 0

    async def post(self, session, texts):
        """The reply's status and scores. Without a reply, what became of the connection."""
        try:
            async with session.post(f"{self.url}/score", json={"texts": texts}) as reply:
                results = (await reply.json()).get("results", [])
        except aiohttp.ClientConnectorError:
            return "not let in", []
        except aiohttp.ClientError:
            return "cut off", []
        assert reply.status != 200 or len(results) == len(texts)
        return reply.status, [result["score"] for result in results]

    async def ready(self, session):
        while (await self.post(session, ["Hello."]))[0] != 200:
            assert self.process.poll() is None, "The server did not start."
            await asyncio.sleep(0.2)

    async def model(self, session):
        async with session.get(f"{self.url}/healthz") as reply:
            return (await reply.json())["model"]

    def megabytes(self):
        return psutil.Process(self.process.pid).memory_info().rss / 1e6

    def peak_megabytes(self):
        return peak_bytes(self.process.pid) / 1e6


async def race(server, session, rows):
    """The clients share out the rows, each a text and its stored score."""

    async def client():
        for text, expected in waiting:
            began = time.perf_counter()
            status, scores = await server.post(session, [text])
            server.waits.append(time.perf_counter() - began)
            assert status == 200, status
            server.largest_error = max(server.largest_error, abs(scores[0] - expected))

    waiting, began = iter(rows), time.perf_counter()
    await asyncio.gather(*(client() for _ in range(CLIENTS)))
    server.seconds += time.perf_counter() - began


async def compare(servers, session, rows):
    for start, server in itertools.product(range(ROUNDS), servers.values()):
        await race(server, session, rows[start::ROUNDS])
    table = [
        {
            "Server": name,
            "Requests a second": len(rows) / server.seconds,
            "p50, ms": 1000 * np.percentile(server.waits, 50),
            "p99, ms": 1000 * np.percentile(server.waits, 99),
            "Peak MB": server.peak_megabytes(),
            "Off the checkpoint by": f"{server.largest_error:.0e}",
        }
        for name, server in servers.items()
    ]
    print_table(table, ".0f")
    print()


async def overload(server, session, texts, seconds):
    """128 clients send 32 texts at a time, which is four times what the queue holds."""

    async def client():
        while time.monotonic() < end:
            status, _ = await server.post(session, [*itertools.islice(texts, 32)])
            outcomes[status] += 1
            await asyncio.sleep(0.5 * (status == 429))

    outcomes, end, before = Counter(), time.monotonic() + seconds, server.peak_megabytes()
    await asyncio.gather(*(client() for _ in range(128)))
    print(f"Overload: {dict(outcomes)}. Peak MB: {before:.0f}, then {server.peak_megabytes():.0f}.")
    return outcomes.keys() == {200, 429}


async def probe(server, session, texts, task):
    """Send one text at a time until the task ends. Return the statuses, and the waits in ms."""
    outcomes, waits = Counter(), []
    while not task.done():
        began = time.perf_counter()
        outcomes[(await server.post(session, [next(texts)]))[0]] += 1
        waits.append(1000 * (time.perf_counter() - began))
        await asyncio.sleep(0.05)
    return outcomes, waits


async def long_texts(server, session, texts, seconds):
    """21 clients send 1 to 50 texts of 20,000 characters at a time, and one sends short texts."""
    words = [text.encode("ascii", "ignore").decode() for text in itertools.islice(texts, 900)]
    draw = random.Random(0)

    async def client(n_texts):
        while time.monotonic() < end:
            batch = [" ".join(draw.choices(words, k=400))[:20_000] for _ in range(n_texts)]
            began = time.monotonic()
            status, _ = await server.post(session, batch)
            outcomes[status] += 1
            waits[status] = max(waits[status], time.monotonic() - began)
            await asyncio.sleep(status == 429)

    outcomes, waits, end = Counter(), Counter(), time.monotonic() + seconds
    load = asyncio.gather(*map(client, [50, 20, 10, 5, 2, 1, 1] * 3))
    small, small_waits = await probe(server, session, texts, load)
    await load
    p50, p99 = np.percentile(small_waits, [50, 99])
    print(
        f"Long texts: {dict(outcomes)}. Longest wait: {waits[200]:.1f} s for an answer, "
        f"{waits[429]:.2f} s for a 429. Short texts meanwhile: {dict(small)}, p50 {p50:.0f} ms, "
        f"p99 {p99:.0f} ms. Peak MB: {server.peak_megabytes():.0f}."
    )
    return outcomes.keys() == {200, 429} and small.keys() == {200}


async def reload(server, session, texts, bundle, times=10):
    """The 32 clients go on sending, while the bundle gets a new threshold and SIGHUP comes."""

    async def change():
        manifest = json.loads((bundle / "bundle.json").read_text())
        for n in range(times):
            old = await server.model(session)
            (manifest["on_int8"] or manifest)["threshold"] = 0.5 + n / 100
            (bundle / "bundle.json").write_text(json.dumps(manifest))
            began = time.monotonic()
            server.process.send_signal(signal.SIGHUP)
            while await server.model(session) == old:
                await asyncio.sleep(0.05)
            seconds.append(time.monotonic() - began)
            await asyncio.sleep(1)
            memory.append(server.megabytes())

    seconds, memory = [], [server.megabytes()]
    changes = asyncio.ensure_future(change())
    seen = await asyncio.gather(*(probe(server, session, texts, changes) for _ in range(CLIENTS)))
    await changes
    outcomes = sum((statuses for statuses, _ in seen), Counter())
    print(
        f"{times} reloads, of {np.median(seconds):.1f} s each: {dict(outcomes)}. Longest wait: "
        f"{max(max(waits) for _, waits in seen):.0f} ms. MB before, and after each: "
        f"{', '.join(f'{size:.0f}' for size in memory)}. Peak: {server.peak_megabytes():.0f}."
    )
    return outcomes.keys() == {200}


async def terminate(server, session, texts):
    """SIGTERM comes just after 28 requests of 32 texts. The 32 clients go on sending."""

    async def client():
        outcome = None
        while outcome != "not let in":
            outcome, _ = await server.post(session, [next(texts)])
            later[outcome] += 1

    later = Counter()
    batches = ([*itertools.islice(texts, 32)] for _ in range(28))
    accepted = asyncio.gather(*(server.post(session, batch) for batch in batches))
    await asyncio.sleep(0.2)
    server.process.terminate()
    began = time.monotonic()
    await asyncio.gather(*(client() for _ in range(CLIENTS)))
    earlier = Counter(status for status, _ in await accepted)
    status = server.process.wait(60)
    print(
        f"SIGTERM: sent before it {dict(earlier)}, after it {dict(later)}. "
        f"Exit status {status}, after {time.monotonic() - began:.1f} s."
    )
    return earlier.keys() - {429} == {200} and "cut off" not in later and status == 0


async def trials(servers, server, bundle, rows, overload_seconds, long_seconds):
    """Compare the servers, and try the lone one. Return whether it answered all that it should."""
    texts = itertools.cycle(text for text, _ in rows)
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        for each in (*servers.values(), server):
            await each.ready(session)
        await compare(servers, session, rows)
        passed = [
            await overload(server, session, texts, overload_seconds),
            await long_texts(server, session, texts, long_seconds),
            await reload(server, session, texts, bundle),
            await terminate(server, session, texts),
        ]
    return all(passed)


def serving(
    run: Path,
    bundle: Path,
    requests: int = 900,
    overload_seconds: float = 5,
    long_seconds: float = 60,
):
    """`serve` against a plain route, and then under overloads and signals.

    Args:
        run: A run with test predictions, a BERT-like encoder and one yes/no head.
        bundle: Its export. The benchmark changes only a copy.
        requests: How many each server gets in the comparison.
        overload_seconds: How long the overload lasts.
        long_seconds: How long the long texts keep coming.
    """
    table = pl.read_parquet(run / "test" / "predictions.parquet")
    rows = table.select(pl.col("text").fill_null(""), "score").rows()[:requests]
    *others, core = sorted(os.sched_getaffinity(0))
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        bundle = shutil.copytree(bundle, Path(folder, "bundle"))
        servers = {name: Server(stack, command, bundle, core) for name, command in SERVERS.items()}
        server = Server(stack, [*PROGRAM, "serve"], bundle, core)
        os.sched_setaffinity(0, others or [core])
        work = trials(servers, server, bundle, rows, overload_seconds, long_seconds)
        if not asyncio.run(asyncio.wait_for(work, 600)):
            raise SystemExit("A trial did not get the replies that it expects.")


EXPERIMENTS = [serving]

if __name__ == "__main__":
    command_line(*EXPERIMENTS)
