"""A stand-in for Lightning that takes milliseconds. Run as a script, it is the command line.

Scores are the votes plus noise, and `model.skill` says how much of each. Files in the folder that
$FAKE_TRAINER names record each training, and can hold one up or make one fail.
"""

import json
import os
import signal
import sys
import time
import zipfile
from pathlib import Path

import numpy as np
import polars as pl
import yaml

from marginal_abuse.data import Source, assign_splits, load
from marginal_abuse.errors import Diverged, UserError
from marginal_abuse.evaluation.predictions import Predictions
from marginal_abuse.study.launch import Fitter
from marginal_abuse.training.config import RunConfig

DEFAULTS = {
    "model": {
        "skill": 1.0,
        "learning_rate": 1e-4,
        "heads": False,
        "encoder": "fake",
        "frozen": False,
    },
    "data": {"soft": False, "batch_size": 32, "train_fraction": 1.0},
    "trainer": {"max_epochs": 2, "devices": "auto", "num_nodes": 1, "enable_progress_bar": True},
}


class FakeTrainer(Fitter):
    preload = ("fake_trainer", "numpy.random")

    def resolve(self, layers):
        config = RunConfig.of(DEFAULTS)
        for layer in layers:
            for name, value in RunConfig.of(layer).items():
                if name not in config:
                    raise UserError(f"`fit` has no setting {name}.")
                config |= {name: yaml.safe_load(value) if isinstance(value, str) else value}
        return config, ("data.soft",) if config["model.heads"] else ()

    def gpu_memories(self):
        return [16] * int(os.environ.get("FAKE_GPUS", 0))

    def train(self, run, splits):
        settings, folder, test = json.loads(run.settings.read_text()), run.path, "test" in splits
        model, data, seed = settings["model"], settings["data"], settings["seed_everything"]
        control = Path(os.environ["FAKE_TRAINER"])
        names = ("CUDA_VISIBLE_DEVICES", "OMP_NUM_THREADS", "SLURM_ARRAY_JOB_ID")
        record = {"key": folder.name, "pid": os.getpid(), "test": test, "seed": seed}
        record["fold"] = data.get("fold")
        record |= {"resumed": (folder / "last.ckpt").exists(), "at": time.time()}
        print("fake training")
        for name in ("last.ckpt", "best.ckpt"):
            with zipfile.ZipFile(folder / "scratch", "w") as checkpoint:
                checkpoint.writestr("weights", "1")
            (folder / "scratch").replace(folder / name)
        with (control / "trained.jsonl").open("a") as file:  # tests may interrupt from here on
            print(json.dumps(record | {name: os.environ.get(name) for name in names}), file=file)
        while (control / f"hold-seed-{seed}").exists():
            time.sleep(0.02)
        if (control / f"raise-{model['skill']}").exists():
            raise RuntimeError("the loss is <b>NaN</b>")
        if (control / f"full-{model['skill']}").exists():
            raise RuntimeError("CUDA out of memory. Tried to allocate 96.00 MiB. GPU 0 has a total")
        if (control / f"diverge-{model['skill']}-{seed}").exists():
            raise Diverged("The loss is non-finite.")
        if (control / f"refuse-{model['skill']}-{seed}").exists():
            raise UserError("Cannot write to /data/diverged/run: the disk is full.")
        if (control / f"die-{model['skill']}").exists():
            os.kill(os.getpid(), signal.SIGKILL)

        skill = model["skill"] * data["train_fraction"] + (data["soft"] and not model["heads"])
        skill /= 1 + np.log10(float(model["learning_rate"]) / 1e-4) ** 2
        source = Source(**data["source"])
        annotations = assign_splits(load(source), source, data.get("fold"))
        for split in splits:
            part = annotations.select_split(split)
            share = part.positive_share()
            if model["encoder"] == "knows-truth":
                share = part.items["gold"].fill_null(0).to_numpy() * 0.6 + share * 0.4
            hard = np.random.default_rng(len(split)).normal(size=len(share))
            luck = np.random.default_rng([seed, len(split)]).normal(size=len(share))
            scores = 1 / (1 + np.exp(-(skill * (2 * share - 1) + hard + 0.01 * luck)))
            columns = {"score": scores, "label": (share >= 0.5).astype(int), "soft_label": share}
            table = pl.DataFrame({"item": part.items["item"], **columns})
            Predictions(table).save(folder / split / "predictions.parquet")


if __name__ == "__main__":
    import fake_trainer  # under the name by which workers can import it

    from marginal_abuse.cli import main
    from marginal_abuse.study import launch

    # A shell's background job inherits an ignored SIGINT, and the tests may run as one.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    launch.Fitter = fake_trainer.FakeTrainer
    sys.exit(main(sys.argv[1:]))
