import shutil

import polars as pl
import pytest
import torch

from marginal_abuse.cli import main
from marginal_abuse.data import simulate


@pytest.fixture(scope="session", autouse=True)
def _one_thread():
    torch.set_num_threads(1)


@pytest.fixture(scope="session")
def votes():
    """A small simulated long table with its own splits. Rater ids look like numbers."""
    annotations = simulate(n_items=171, n_raters=6, votes_per_item=3, prevalence=0.35).annotations
    items = annotations.items.select("item", "text").with_columns(
        split=pl.Series(["train"] * 103 + ["val"] * 31 + ["test"] * 37)
    )
    names = pl.Series(["1e3", "1000", "12e45", "007", "7", "null"])
    return items[annotations.item_index].with_columns(
        rater=names.gather(annotations.rater_index), label=annotations.label_index
    )


@pytest.fixture(scope="session")
def labels(votes, tmp_path_factory):
    path = tmp_path_factory.mktemp("labels") / "labels.csv"
    votes.write_csv(path)
    return path


@pytest.fixture(scope="session")
def fit_args(labels):
    def make(folder, method="majority", *options):
        return [
            "fit",
            f"--config=configs/method/{method}.yaml",
            f"--data.source.path={labels}",
            "--model.encoder=scratch",
            *["--data.aggregator.encoder=scratch"] * (method == "with_text"),
            "--data.batch_size=16",
            "--trainer.accelerator=cpu",
            "--trainer.enable_progress_bar=false",
            *["--trainer.max_epochs=2"] * ("max_steps" not in str(options)),
            f"--trainer.default_root_dir={folder}",
            *map(str, options),
        ]

    return make


@pytest.fixture(scope="session")
def _trained(fit_args, tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    assert main(fit_args(folder, "multi_label")) == 0
    return folder


@pytest.fixture
def trained(_trained, tmp_path):
    """A copy of a finished multi-label run."""
    return shutil.copytree(_trained, tmp_path / "trained")
