"""`serve` against a plain FastAPI route around the pipeline; then overloads and signals.

    marginal-abuse export RUN --out BUNDLE --int8
    python -m benchmarks.serving RUN BUNDLE

Each of 32 clients sends one of the run's test texts, waits for the reply, and sends the next. The
servers take turns on the same core, on loopback, and the clients keep to the other cores. It needs
Linux, and exits with status 1 if an accepted request goes unanswered.
"""

import argparse
import asyncio
import itertools
import json
import os
import random
import re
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

CLIENTS = 32
CORES = sorted(os.sched_getaffinity(0))
SERVE = ["marginal_abuse", "serve", "--long_texts=truncate"]
SERVERS = {
    "plain route": ["benchmarks.plain_server"],
    "plain, serial": ["benchmarks.plain_server", "--serial"],
    "serve, float32": [*SERVE, "--backend=onnx"],
    "serve": SERVE,
}


class Server:
    """A server's process, and what its clients saw."""

    def __init__(self, stack, command, bundle):
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        program = ["taskset", "-c", str(CORES[-1]), sys.executable, "-m", *command]
        threads = dict.fromkeys(("OMP_NUM_THREADS", "RAYON_NUM_THREADS", "POLARS_MAX_THREADS"), "1")
        self.process = stack.enter_context(
            subprocess.Popen([*program, bundle, f"--port={port}"], env=os.environ | threads)
        )
        stack.callback(self.process.kill)
        self.url = f"http://127.0.0.1:{port}"
        self.waits, self.seconds, self.cpu_seconds = [], 0, 0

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

    def cpu(self):
        return sum(psutil.Process(self.process.pid).cpu_times()[:2])

    def peak_megabytes(self):
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return int(re.search(r"VmHWM:\s*(\d+)", status)[1]) * 1024 / 1e6


async def race(server, session, rows):
    """The clients share out the rows. Return the largest difference from the stored scores."""

    async def client():
        for text, expected in waiting:
            began = time.perf_counter()
            status, scores = await server.post(session, [text])
            server.waits.append(time.perf_counter() - began)
            assert status == 200, status
            differences.append(abs(scores[0] - expected))

    waiting, differences = iter(rows), []
    began, cpu = time.perf_counter(), server.cpu()
    await asyncio.gather(*(client() for _ in range(CLIENTS)))
    server.seconds += time.perf_counter() - began
    server.cpu_seconds += server.cpu() - cpu
    return max(differences)


async def compare(servers, session, rows, n_rounds):
    worst = Counter()
    for start in range(n_rounds):
        for name, server in servers.items():
            worst[name] = max(worst[name], await race(server, session, rows[start::n_rounds]))
    print(f"{len(rows):,} requests of one text from {CLIENTS} clients, each server on one core")
    print(f"{'':16}requests/s  ratio  a CPU second  ratio  p50 ms  p99 ms  peak MB  off by")
    plain = servers["plain route"]
    for name, own in servers.items():
        p50, p99 = 1000 * np.percentile(own.waits, [50, 99])
        print(
            f"{name:16}{len(rows) / own.seconds:10.1f}{plain.seconds / own.seconds:6.2f}×"
            f"{len(rows) / own.cpu_seconds:14.1f}{plain.cpu_seconds / own.cpu_seconds:6.2f}×"
            f"{p50:8.0f}{p99:8.0f}{own.peak_megabytes():9.0f}{worst[name]:8.0e}"
        )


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


async def main(options):
    table = pl.read_parquet(options.run / "test" / "predictions.parquet")
    rows = table.select(pl.col("text").fill_null(""), "score").rows()[: options.requests]
    texts = itertools.cycle(text for text, _ in rows)
    with ExitStack() as stack:
        bundle = Path(stack.enter_context(tempfile.TemporaryDirectory()), "bundle")
        shutil.copytree(options.bundle, bundle)
        commands = {} if options.no_comparison else SERVERS
        servers = {name: Server(stack, own, bundle) for name, own in commands.items()}
        server = Server(stack, ["marginal_abuse", "serve"], bundle)
        os.sched_setaffinity(0, CORES[:-1] or CORES)
        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
            for each in (*servers.values(), server):
                await each.ready(session)
            if servers:
                await compare(servers, session, rows, options.rounds)
            sound = [
                await overload(server, session, texts, options.overload),
                await long_texts(server, session, texts, options.long),
                await reload(server, session, texts, bundle),
                await terminate(server, session, texts),
            ]
            return all(sound)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("run", type=Path)
    parser.add_argument("bundle", type=Path)
    parser.add_argument("--requests", type=int, default=900, help="To each server.")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--overload", type=float, default=5, help="Its length in seconds.")
    parser.add_argument("--long", type=float, default=60, help="That of the long texts.")
    parser.add_argument("--no_comparison", action="store_true", help="The plain route is left out.")
    sys.exit(not asyncio.run(asyncio.wait_for(main(parser.parse_args()), 600)))
