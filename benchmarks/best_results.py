"""What was tried for the best results on the three LeWiDi data sets.

    python -m benchmarks.best_results runs/best           # train; figures on validation
    python -m benchmarks.best_results runs/best --test    # the final settings, on the test splits

Name some trials after the folder to train and show only those. All of them take about 80
core-minutes on a processor that has bfloat16 instructions.
"""

import argparse
from pathlib import Path

import numpy as np
import torch
from lightning import Callback
from scipy.optimize import minimize
from scipy.special import expit, logit, xlogy
from sklearn.metrics import average_precision_score

from marginal_abuse import training
from marginal_abuse.evaluation import Predictions
from marginal_abuse.runs import RunFolder

DATA = {"md": "md_agreement", "ca": "convabuse", "hs": "hs_brexit", "pq": "popquorn"}
ENCODERS = {
    "mini": "sentence-transformers/all-MiniLM-L6-v2",
    "rob": "FacebookAI/roberta-base",
    "mod": "answerdotai/ModernBERT-base",
}
CONTEXT = {"data.source.context": ["prev_agent", "prev_user", "agent"], "model.max_length": 64}
POPQUORN = {"data.source.positive": [3, 4, 5], "model.max_length": 128}
WARM = {"model.warm_start": "md_mini"}
# A name starts with the data set and the encoder. Each has its epochs and any other settings.
TRIALS = {
    "md_mini": (3, {"method": "majority_soft", "model.readout": "native"}),
    "md_rob_e2": (2, {}),
    "ca_mini_e2": (2, {}),
    "ca_mini_e4": (4, {}),
    "ca_mini_ctx_e2": (2, CONTEXT),
    "ca_mini_warm_e2": (2, WARM),
    "ca_rob_e2": (2, {}),
    "ca_rob_ctx_e2": (2, CONTEXT),
    "hs_mini_e2": (2, {}),
    "hs_mini_e2_s1": (2, {"seed_everything": 1}),
    "hs_mini_e6": (6, {}),
    "hs_mini_e6_s1": (6, {"seed_everything": 1}),
    "hs_mini_e8": (8, {}),
    "hs_mini_warm_e6": (6, WARM),
    "hs_rob_e5": (5, {}),
    "hs_rob_e6": (6, {}),
    "hs_mod_e5": (5, {}),
    "pq_mini_e2": (2, POPQUORN),
    "pq_mini_e5": (5, POPQUORN),
}
# The final settings, chosen by validation cross-entropy: the first run alone, or the mean of both.
PAIRS = [("md_rob_e2", "md_mini"), ("ca_rob_ctx_e2", "ca_mini_e2"), ("hs_rob_e6", "hs_mini_e6")]
AVERAGED = "averaged.npy"


class AverageWeights(Callback):
    """Saves the validation scores of the mean weights over the last 60% of the steps."""

    def __init__(self):
        self.mean, self.count = [], 0

    @torch.no_grad()
    def on_train_batch_end(self, trainer, model, *_):
        step, total = trainer.global_step, trainer.estimated_stepping_batches
        if step >= 0.4 * total and step % max(1, total // 25) == 0:
            self.mean = self.mean or [own.clone() for own in model.parameters()]
            self.count += 1
            for mean, own in zip(self.mean, model.parameters(), strict=True):
                mean.lerp_(own, 1 / self.count)

    @torch.no_grad()
    def on_train_end(self, trainer, model):
        for mean, own in zip(self.mean, model.eval().parameters(), strict=True):
            own.copy_(mean)
        with trainer.precision_plugin.forward_context():
            for batch in trainer.val_dataloaders:
                model.predict_step(batch, 0)
        model.on_predict_epoch_end()
        np.save(Path(trainer.default_root_dir, AVERAGED), model.outputs["score"])


def predictions(folder, name, split):
    run = RunFolder(folder / name)
    if not run.predictions("val").is_file():
        (data, encoder, *_), (epochs, settings) = name.split("_"), TRIALS[name]
        settings = settings | {"trainer.max_epochs": epochs, "trainer.precision": "bf16-mixed"}
        settings["trainer.callbacks"] = [{"class_path": "benchmarks.best_results.AverageWeights"}]
        if earlier := settings.get("model.warm_start"):
            predictions(folder, earlier, "val")
            settings["model.warm_start"] = str(folder / earlier)
        method = settings.pop("method", "shared_rater")
        options = {"encoder": ENCODERS[encoder], "settings": settings, "score": ["val"]}
        training.fit(DATA[data], method, out=run, resume=True, **options)
    if not run.predictions(split).is_file():
        training.test(run)
    return Predictions.load(run.predictions(split)).table


def cross_entropy(scores, shares):
    return -np.mean(xlogy(shares, scores) + xlogy(1 - shares, 1 - scores))


def fitted_to_shares(scores, shares):
    """Platt scaling, with the share of positive votes as the target."""

    def scaled(line, given):
        return expit(line[0] * logit(given) + line[1])

    line = minimize(lambda line: cross_entropy(scaled(line, scores), shares), [1.0, 0.0]).x
    return lambda given: scaled(line, given)


def out_of_fold(scores, shares):
    folds, found = np.random.default_rng(0).permutation(len(scores)) % 5, np.zeros(len(scores))
    for held in (folds == fold for fold in range(5)):
        found[held] = fitted_to_shares(scores[~held], shares[~held])(scores[held])
    return found


def figures(table, scores):
    pr_auc = average_precision_score(table["label"], scores)
    return f"{pr_auc:.3f} | {cross_entropy(scores, table['soft_label'].to_numpy()):.3f}"


def row(folder, names, split):
    tables = [predictions(folder, name, split) for name in names]
    scores = np.mean([table["score"].to_numpy() for table in tables], axis=0, dtype=np.float64)
    cells = [" + ".join(names), figures(tables[0], scores)]
    if split == "val":
        shares = tables[0]["soft_label"].to_numpy()
        cells.append(f"{cross_entropy(out_of_fold(scores, shares), shares):.3f}")
        if len(names) == 1:
            cells.append(figures(tables[0], np.load(folder / names[0] / AVERAGED)))
    return f"| {' | '.join(cells)} |"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("trials", nargs="*")
    parser.add_argument("--test", action="store_true")
    options = parser.parse_args()
    if options.test:
        print("| Runs | PR AUC | Cross-entropy |")
        rows = [names for pair in PAIRS for names in (pair[:1], pair)]
    else:
        print("| Runs | PR AUC | Cross-entropy | Calibrated | Mean weights: PR AUC | Its entropy |")
        rows = [[name] for name in options.trials or TRIALS] + PAIRS * (not options.trials)
    for names in rows:
        print(row(options.folder, names, "test" if options.test else "val"), flush=True)
