"""Texts a second in training and in scoring, against transformers' own tools.

training
    `fit` and transformers' `Trainer` take turns. They get the same texts, encoder, batch size,
    precision and threads, for one epoch over a random sample of MD-Agreement's training split. The
    clock runs from the first step to the last, and a figure is the mean over the rounds. "Share of
    the peak" compares the arithmetic done on real tokens, without padding, with the most that the
    machine does on a large matrix product.

scoring
    Each backend of a bundle, and the text-classification pipeline, score a run's test texts. The
    run needs a BERT-like encoder and one yes/no head. The bundle comes from
    `marginal-abuse export RUN --out BUNDLE --int8`. The pipeline gets the same weights, batch size
    and length limit, and like it the bundle reads no sentences and only a long text's start. Times
    are CPU time on one thread. The contestants take turns on each block of texts, so that other
    work disturbs them alike.
"""

import json
import os
import tempfile
import time
from collections import Counter, defaultdict
from functools import partial
from pathlib import Path
from typing import Literal

import lightning
import numpy as np
import polars as pl
import safetensors.torch
import torch
import transformers
from sklearn.metrics import average_precision_score

from benchmarks.disguises import reading
from benchmarks.harness import MINILM, command_line, print_table, restart_on_one_thread
from marginal_abuse.data import load
from marginal_abuse.encoding.tokenizer import read_windows
from marginal_abuse.serving import Scorer
from marginal_abuse.serving.bundle import GRAPHS
from marginal_abuse.training import fit

BLOCK, BATCH_SIZE = 512, 32
TIMES = []


def tick():
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    TIMES.append(time.perf_counter())


class OurClock(lightning.Callback):
    def on_train_start(self, *args):
        tick()

    def on_train_batch_end(self, trainer, *args):
        if trainer.is_last_batch or trainer.global_step == trainer.max_steps:
            tick()


class PeerClock(transformers.TrainerCallback):
    def on_train_begin(self, *args, **kwargs):
        tick()

    def on_epoch_end(self, *args, **kwargs):
        tick()


def our_seconds(labels, encoder, accelerator, precision, method, max_steps=-1):
    settings = {
        "data.batch_size": BATCH_SIZE,
        "trainer.accelerator": accelerator,
        "trainer.precision": precision,
        "trainer.max_steps": max_steps,
        "trainer.enable_progress_bar": False,
        "trainer.callbacks": [f"{__name__}.OurClock"],
    }
    with tempfile.TemporaryDirectory() as folder:
        fit(labels, method, out=folder, encoder=encoder, epochs=1, settings=settings)
    return TIMES[-1] - TIMES[-2]


def peer_seconds(rows, tokenizer, encoder, accelerator, precision, sampling):
    model = transformers.AutoModelForSequenceClassification.from_pretrained(encoder)
    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder,
            per_device_train_batch_size=BATCH_SIZE,
            num_train_epochs=1,
            train_sampling_strategy=sampling,
            bf16=precision == "bf16-mixed",
            use_cpu=accelerator == "cpu",
            save_strategy="no",
            disable_tqdm=True,
            report_to="none",
        )
        trainer = transformers.Trainer(
            model, arguments, train_dataset=rows, processing_class=tokenizer, callbacks=[PeerClock]
        )
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()
    return TIMES[-1] - TIMES[-2]


def matmul_peak(accelerator, precision):
    """The best FLOP/s on a large product."""
    dtype = torch.bfloat16 if precision == "bf16-mixed" else torch.float32
    size, device = (2048, "cpu") if accelerator == "cpu" else (8192, "cuda")
    matrix = torch.randn(size, size, device=device).to(dtype)
    seconds = []
    for _ in range(5):
        tick()
        torch.nn.functional.linear(matrix, matrix, matrix[0])
        tick()
        seconds.append(TIMES[-1] - TIMES[-2])
    return 2 * size**3 / min(seconds)


def plain_pipeline(bundle):
    """Return a function from texts, and the pipeline's settings, to a bundle's own scores.

    It uses none of our code. The plain server of `benchmarks.serving` runs this function's source.
    """
    manifest = json.loads((bundle / "bundle.json").read_text())
    head = safetensors.torch.load_file(bundle / "head.safetensors")
    if len(head.get("bias", ())) != 1 or manifest["readout"] not in ("native", "mean", "first"):
        raise SystemExit("Give a model with one yes/no head, that reads the encoder's last layer.")
    if not (bundle / "tokenizer" / "tokenizer_config.json").exists():
        raise SystemExit("The pipeline needs a pretrained encoder's tokenizer, not `scratch`.")
    config = transformers.AutoConfig.for_model(**json.loads((bundle / "encoder.json").read_text()))
    config.num_labels = 1
    model = transformers.AutoModelForSequenceClassification.from_config(config).eval()
    weights = safetensors.torch.load_file(bundle / "encoder.safetensors")
    head = {name: tensor.float() for name, tensor in head.items()}

    def forward(input_ids, attention_mask, **_):
        hidden = model.base_model(input_ids=input_ids, attention_mask=attention_mask)[0]
        mask, is_mean = attention_mask.unsqueeze(-1), manifest["readout"] == "mean"
        features = (hidden * mask).sum(1) / mask.sum(1) if is_mean else hidden[:, 0]
        logits = features @ head["weight"].T + head["bias"]
        return transformers.modeling_outputs.SequenceClassifierOutput(logits=logits)

    if manifest["readout"] == "native":  # the head is the one layer that the encoder lacks
        lacking = model.state_dict().keys() - weights.keys()
        weights |= {name: head[name.rpartition(".")[2]] for name in lacking}
        model.load_state_dict(weights, assign=True)
    else:
        missing = model.base_model.load_state_dict(weights, strict=False, assign=True)[0]
        assert all("pooler" in name for name in missing), missing
        model.forward = forward
    tokenizer = transformers.AutoTokenizer.from_pretrained(bundle / "tokenizer")
    pipeline = transformers.pipeline("text-classification", model, tokenizer=tokenizer, device=-1)
    limit = {"truncation": True, "max_length": manifest["max_length"]}
    return lambda texts, **settings: [row["score"] for row in pipeline(texts, **limit, **settings)]


def contestants(bundle):
    """Return functions from texts to scores, by name."""
    pipeline = partial(plain_pipeline(bundle), batch_size=BATCH_SIZE)

    def presorted(texts):
        order = np.argsort([*map(len, texts)])
        return np.array(pipeline([texts[i] for i in order]))[order.argsort()]

    def ours(backend):
        scorer = Scorer.load(bundle, backend=backend, batch_size=BATCH_SIZE, long_texts="truncate")
        scorer = reading(scorer, sentences=False)
        return lambda texts: scorer.table(texts)["score"].to_numpy()

    backends = ["torch", *(name for name, file in GRAPHS.items() if (bundle / file).exists())]
    plain = {"pipeline": pipeline, "pipeline, in order of length": presorted}
    return plain | {name: ours(name) for name in backends}


def training(
    encoder: str = MINILM,
    texts: int = 960,
    rounds: int = 2,
    accelerator: Literal["cpu", "gpu"] = "cpu",
    precision: Literal["32-true", "bf16-mixed"] = "32-true",
):
    """`fit` against transformers' Trainer."""
    os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    transformers.logging.set_verbosity_error()
    train = load("md_agreement").select_split("train")
    items = train.items.select("item", "text").with_columns(label=train.majority())
    items = items.sample(texts + 64, seed=0, shuffle=True)
    items = items.with_columns(split=pl.Series(["train"] * texts + ["val"] * 32 + ["test"] * 32))
    votes = items[np.arange(len(items)).repeat(5)].with_columns(rater=pl.int_range(pl.len()) % 248)
    tokenizer = transformers.AutoTokenizer.from_pretrained(encoder)
    rows = [
        {**tokenizer(text, truncation=True, max_length=256), "label": label}
        for text, label in items.head(texts).select("text", "label").rows()
    ]
    ours = partial(our_seconds, votes, encoder, accelerator, precision)
    peer = partial(peer_seconds, rows, tokenizer, encoder, accelerator, precision)
    trainers = {
        "fit, majority": partial(ours, "majority"),
        "fit, multi_label with 248 raters": partial(ours, "multi_label"),
        "Trainer, grouped by length": partial(peer, "group_by_length"),
        "Trainer, dynamic padding": partial(peer, "random"),
    }
    ours("majority", max_steps=8)  # the first steps are slow
    seconds = np.mean([[run() for run in trainers.values()] for _ in range(rounds)], axis=0)

    config = transformers.AutoConfig.from_pretrained(encoder)
    width, lengths = config.hidden_size, np.array([len(row["input_ids"]) for row in rows])
    per_token = 4 * width**2 + 2 * width * config.intermediate_size + 2 * width * lengths
    flops = 6 * config.num_hidden_layers * float(per_token @ lengths)  # forward and backward
    peak = matmul_peak(accelerator, precision)
    print(f"{precision}, {torch.get_num_threads()} threads, peak {peak / 1e9:,.0f} GFLOP/s")
    print_table(
        {
            "Trained by": name,
            "Texts a second": f"{texts / taken:.1f}",
            "We are faster by": f"{taken / seconds[0]:.2f}×",
            "Share of the peak": f"{flops / taken / peak:.0%}",
        }
        for name, taken in zip(trainers, seconds, strict=True)
    )


def scoring(run: Path, bundle: Path, texts: int = 1024):
    """Each backend against transformers' pipeline, on so many of a run's test texts."""
    restart_on_one_thread()
    table = pl.read_parquet(run / "test" / "predictions.parquet")
    every, scorers = table["text"].fill_null("").to_list(), contestants(bundle)
    timed, stored = every[:texts], table["score"].to_numpy()

    seconds, scores = Counter(), defaultdict(list)
    for score in scorers.values():
        score(timed[:BATCH_SIZE])  # warm up
    for start in range(0, len(timed), BLOCK):
        for name, score in scorers.items():
            began = time.process_time()
            scores[name].extend(score(timed[start : start + BLOCK]))
            seconds[name] += time.process_time() - began
    print(f"{len(timed):,} test texts, {torch.cpu.get_capabilities().get('cpu_name', '')}")
    print_table(
        {
            "Scored by": name,
            "Texts a second": f"{len(timed) / taken:.1f}",
            "Ratio": f"{seconds['pipeline'] / taken:.2f}×",
            "Off the checkpoint by": f"{abs(scores[name] - stored[:texts]).max():.1e}",
        }
        for name, taken in seconds.items()
    )

    default, began = reading(Scorer.load(bundle), sentences=False), time.process_time()
    list(read_windows(default.bundle.tokenizer, timed, None, default.bundle.max_length, True))
    tokenising = (time.process_time() - began) / seconds[default.backend]
    before, after = (
        average_precision_score(table["label"], each)
        for each in (stored, scorers[default.backend](every))
    )
    print(
        f"\nThe default is {default.backend}. Tokenising takes {tokenising:.1%} of its time. On "
        f"all {len(every):,} test texts its PR AUC is {after:.4f}; the checkpoint's, {before:.4f}."
    )


EXPERIMENTS = [training, scoring]

if __name__ == "__main__":
    command_line(*EXPERIMENTS)
