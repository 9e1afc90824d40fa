"""Check and time what a GPU does by default, on simulated labels and random-weight encoders.

With encoders of MiniLM's and RoBERTa's sizes, it compares training, frozen features and scoring in
their default bf16 with float32, for speed and for results. Then a study's runs share the GPU, and
take it one at a time. Last comes one `build`, which must keep to its minutes.

It downloads nothing, is meant to take under eight minutes, and exits with status 1 if a check
fails. It has never run on a GPU.
"""

import gc
import logging
import os
import re
import sys
import tempfile
import time
import traceback
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl
import torch
from lightning import Callback
from transformers import BertConfig, BertModel, BertTokenizer

from benchmarks.harness import command_line, vote_table
from marginal_abuse.building import build
from marginal_abuse.data import simulate
from marginal_abuse.encoding.encoder import quiet_transformers
from marginal_abuse.encoding.features import Batching, TextFeatures, has_bf16
from marginal_abuse.encoding.tokenizer import CUDA_MULTIPLE
from marginal_abuse.files import read_json
from marginal_abuse.models.checkpoint import KEY, read_checkpoint
from marginal_abuse.serving import Scorer
from marginal_abuse.study import compare
from marginal_abuse.study.launch import Fitter, worker_slots
from marginal_abuse.training import fit

SIZES = {"MiniLM": (6, 384, 30_522), "RoBERTa": (12, 768, 50_265)}  # layers, width, vocabulary
RUN_GIB = 10  # what `worker_slots` allows a run
WARM_STEPS = 10


class Clock(Callback):
    """Keeps the latest training's steps a second, without warming up, validating or saving."""

    speed = 0.0

    def on_train_batch_end(self, trainer, pl_module, outputs, batch, batch_idx):
        if batch_idx + 1 in (WARM_STEPS, trainer.num_training_batches):
            float(outputs["loss"])  # which waits for the device
            if batch_idx + 1 == WARM_STEPS:
                self.started = time.perf_counter()
            else:
                Clock.speed = (batch_idx + 1 - WARM_STEPS) / (time.perf_counter() - self.started)


def timed(function, values):
    """Return `function(values)` and the values that it takes a second, once it is warm."""
    function(values)
    started = time.perf_counter()
    return function(values), len(values) / (time.perf_counter() - started)


class Benchmark:
    def __init__(self, folder, tiny):
        self.folder, self.tiny = folder, tiny
        self.device = "cpu" if tiny else "cuda"
        self.failures = []
        self.labels = folder / "labels.parquet"
        votes = simulate(n_items=600 if tiny else 4000, prevalence=0.35).annotations
        # Simulated texts are short. Repeated, most are as long as comments, and some fill a window.
        times = np.random.default_rng(0).geometric(0.9 if tiny else 0.2, votes.n_items)
        texts = [" ".join([text] * n) for text, n in zip(votes.items["text"], times, strict=True)]
        vote_table(votes, votes.items.select("item", text=pl.Series(texts))).write_parquet(
            self.labels
        )
        self.texts = texts if tiny else [*texts, *(f"the {text}" for text in texts)]
        sizes = {"tiny": (2, 64, 1000)} if tiny else SIZES
        self.encoders = {name: self.make_encoder(name, *size) for name, size in sizes.items()}

    def make_encoder(self, name, layers, width, n_words):
        words = sorted(set(re.findall(r"\w+|\S", " ".join(self.texts).lower())))
        words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *words]
        words += [f"[unused{n}]" for n in range(n_words - len(words))]
        config = BertConfig(
            vocab_size=len(words),
            num_hidden_layers=layers,
            hidden_size=width,
            intermediate_size=4 * width,
            num_attention_heads=2 if self.tiny else 12,
        )
        torch.manual_seed(0)
        path = self.folder / name
        with quiet_transformers():
            BertModel(config).save_pretrained(path)
        BertTokenizer(vocab={word: n for n, word in enumerate(words)}).save_pretrained(path)
        return str(path)

    def check(self, holds, claim, only_on_gpu=False):
        skipped = only_on_gpu and self.tiny
        print(f"  {'skipped' if skipped else 'ok' if holds else 'FAILED':8}{claim}", flush=True)
        if not (holds or skipped):
            self.failures.append(claim)

    @contextmanager
    def step(self, title):
        """Report a step's time and memory. If it raises, the later steps still run."""
        print(title, flush=True)
        gc.collect()
        if not self.tiny:
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()
        started = time.perf_counter()
        try:
            yield
        except Exception as error:
            traceback.print_exc()
            self.check(False, f"{title}: {error!r}")
        seconds = time.perf_counter() - started
        print(f"  {seconds:.0f} s; this process's peak on the GPU was {self.peak():.1f} GiB")

    def peak(self):
        return 0 if self.tiny else torch.cuda.max_memory_reserved() / 2**30

    def train(self, name, label, precision):
        """Return a run's precision, steps a second and validation cross-entropy."""
        settings = {
            "trainer.accelerator": self.device,
            "trainer.precision": precision,
            "trainer.callbacks+": f"{__name__}.Clock",
            "trainer.enable_progress_bar": False,
        }
        out = self.folder / f"{name}-{label}"
        run = fit(self.labels, encoder=self.encoders[name], epochs=2, out=out, settings=settings)
        run.last.unlink()
        loss = read_json(run.metrics("val"))["cross_entropy"]
        used = read_checkpoint(run.best)[KEY]["precision"]
        print(f"  {used}: {Clock.speed:.1f} steps a second, validation cross-entropy {loss:.3f}")
        return used, Clock.speed, loss

    def training(self, name):
        used, speed, loss = self.train(name, "default", "bf16-mixed" if self.tiny else None)
        peak = self.peak()
        _, old_speed, old_loss = self.train(name, "float32", "32-true")
        print(f"  bf16 trains {speed / old_speed:.2f} times as fast as float32 with TF32")
        self.check(used == "bf16-mixed", "training is in bf16 by default", True)
        self.check(loss < old_loss + 0.05, "its cross-entropy is at most 0.05 above float32's")
        self.check(peak < RUN_GIB - 1, f"its {peak:.1f} GiB fit a worker's {RUN_GIB}", True)

    def features(self, name):
        reader = TextFeatures.load(self.encoders[name], device=self.device)
        tokenizer = reader.tokenizer

        def in_32_rows(texts):
            tokens = tokenizer.encode(texts, reader.max_length)
            batching = Batching(32, multiple=CUDA_MULTIPLE)
            return batching.run(reader.encoder.eval().features, tokens, tokenizer.pad_id, 256)

        old, old_speed = timed(in_32_rows, self.texts)
        new, speed = timed(reader.computed, [*zip(self.texts)])
        gap = np.abs(new - old).max()
        error = (np.linalg.norm(new - old, axis=1) / np.linalg.norm(old, axis=1)).max()
        print(
            f"  {speed:,.0f} texts a second against {old_speed:,.0f}; largest difference {gap:.2g}"
        )
        self.check(error < 0.03, f"no vector moves by 3% of its length ({error:.2%})")
        self.check(error > 1e-5, "features are in bf16 by default", True)
        self.check(speed > old_speed, "they are faster than in 32 rows of float32", True)

    def scores(self, name):
        load = partial(Scorer.load, self.folder / f"{name}-default", device=self.device)
        exact, scorer = load(batch_size=32, float32=True), load()
        old, old_speed = timed(exact.table, self.texts)
        new, speed = timed(scorer.table, self.texts)
        gap = (new["probability"] - old["probability"]).abs().max()
        changed = (new["flagged"] != old["flagged"]).sum()
        print(f"  {speed:,.0f} texts a second against {old_speed:,.0f}")
        self.check(gap < 0.05, f"no probability moves by 0.05 ({gap:.2g})")
        self.check(changed <= len(new) / 200, f"at most 0.5% of flags change ({changed:,})")
        self.check(gap > 1e-5, "scores are in bf16 by default", True)
        self.check(speed > old_speed, "they are faster than in 32 rows of float32", True)
        judged = scorer.predict(pl.DataFrame({"text": self.texts[:500]}))["score"]
        gap = (judged - old["score"][:500]).abs().max()
        self.check(gap < 1e-4, f"the scores that set thresholds are float32's ({gap:.2g})")

    def sharing(self, name):
        study = partial(
            compare,
            self.labels,
            ["shared_rater"],
            encoder=self.encoders[name],
            folds=0,
            seeds=1 if self.tiny else 2,
            epochs=1 if self.tiny else 2,
            gpus=[] if self.tiny else [0],
        )
        study(out=self.folder / "plan", dry_run=True)  # starts the process that workers fork from
        n_workers = len(worker_slots(None, [] if self.tiny else [0], Fitter().gpu_memories()))
        seconds, areas = [], []
        for workers in (None, 1):  # so that warm caches favour the single worker
            out = self.folder / f"study-{workers}"
            started = time.perf_counter()
            areas.append(study(out=out, workers=workers).table.sort("method")["pr_auc"])
            seconds.append(time.perf_counter() - started)
            self.check(not any(out.glob("runs/*/failed.json")), "no run fails")
        print(
            f"  {n_workers} at a time take {seconds[0]:.0f} s, and one at a time {seconds[1]:.0f} s"
        )
        self.check((areas[0] - areas[1]).abs().max() < 0.02, "sharing moves no PR AUC by 0.02")
        self.check(n_workers == 1 or seconds[0] < seconds[1], "sharing is faster", True)

    def building(self, name):
        minutes = 1 if self.tiny else 2
        started = time.perf_counter()
        out = self.folder / "build"
        built = build("simulated", out=out, encoders=[self.encoders[name]], minutes=minutes)
        taken = (time.perf_counter() - started) / 60
        area = built.summary["pr_auc"]
        self.check(area > 0.5, f"its PR AUC ({area:.3f}) is far above chance, about 0.25")
        self.check(taken < 1.2 * minutes, f"it keeps to its {minutes} minutes ({taken:.1f})", True)

    def run(self):
        smallest = next(iter(self.encoders))
        steps = [
            (step, name)
            for name in self.encoders
            for step in (self.training, self.features, self.scores)
        ]
        for step, name in [*steps, (self.sharing, smallest), (self.building, smallest)]:
            with self.step(f"{step.__name__.capitalize()}, with an encoder of {name} size"):
                step(name)


def gpu(tiny: bool = False):
    """Check and time what one GPU does by default.

    Args:
        tiny: Use a tiny encoder on the CPU, only to show that this benchmark runs.
    """
    if not (tiny or has_bf16("cuda")):
        sys.exit("This needs a GPU with bf16: NVIDIA's Ampere or later. On a CPU: --tiny true")
    print(f"{'CPU' if tiny else torch.cuda.get_device_name()}, torch {torch.__version__}")
    logging.getLogger("marginal_abuse").setLevel(logging.ERROR)
    started = time.perf_counter()
    with tempfile.TemporaryDirectory() as folder:
        os.environ["MARGINAL_ABUSE_CACHE"] = f"{folder}/cache"
        benchmark = Benchmark(Path(folder), tiny)
        benchmark.run()
    minutes = (time.perf_counter() - started) / 60
    print(f"{len(benchmark.failures)} checks failed, in {minutes:.1f} minutes.")
    sys.exit(bool(benchmark.failures))


EXPERIMENTS = [gpu]

if __name__ == "__main__":
    command_line(*EXPERIMENTS)
