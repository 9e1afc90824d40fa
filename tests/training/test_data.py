import math

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from lightning import Trainer, seed_everything

from marginal_abuse.aggregation import DawidSkene, MajorityVote
from marginal_abuse.data import Source, load, simulate
from marginal_abuse.encoding.encoder import weights_hash
from marginal_abuse.encoding.tokenizer import Tokenizer, Tokens, Window
from marginal_abuse.errors import UserError
from marginal_abuse.models import Baseline, Classifier, LabelModelPooling, TwoStep
from marginal_abuse.models.checkpoint import Crowd, TrainingSpec
from marginal_abuse.tasks import Binary
from marginal_abuse.training import RaterDataModule
from marginal_abuse.training.batches import Batches, Split, scoring_batches, training_batches
from marginal_abuse.training.preparation import cached_probabilities

small = st.integers(1, 4)


@given(st.integers(1, 300), small, small, small, st.integers(0, 9))
def test_ranks_share_each_global_batch_exactly(n_items, batch_size, world, accumulation, epoch):
    lengths = np.random.default_rng(n_items).integers(1, 50, n_items)
    batches = [
        training_batches(lengths, batch_size, 7, rank, world, accumulation, epoch)
        for rank in range(world)
    ]
    n_steps = math.ceil(n_items / (batch_size * world * accumulation))
    assert {len(own) for own in batches} == {n_steps * accumulation}
    assert max(len(batch) for own in batches for batch in own) <= batch_size
    alone = training_batches(lengths, batch_size * world * accumulation, 7, 0, 1, 1, epoch)
    assert sorted(np.concatenate(alone)) == list(range(n_items))
    for step, rows in enumerate(alone):
        parts = [own[step * accumulation + i] for own in batches for i in range(accumulation)]
        assert sorted(np.concatenate(parts)) == sorted(rows)


def test_batches_need_little_padding_and_change_each_epoch():
    lengths = np.random.default_rng(0).integers(5, 100, 5000)
    first, second = (training_batches(lengths, 32, 0, 0, 1, 1, epoch) for epoch in (0, 1))
    assert sum(lengths[rows].max() * len(rows) for rows in first) < 1.05 * lengths.sum()
    assert not {frozenset(rows) for rows in first} & {frozenset(rows) for rows in second}


@given(st.integers(1, 50), small, small)
def test_evaluation_has_each_item_once_and_equal_batch_counts(n_items, batch_size, world):
    rows = np.arange(n_items)
    ranks = [scoring_batches(rows % 7, rows, batch_size, r, world) for r in range(world)]
    assert len({len(own) for own in ranks}) == 1
    assert sorted(np.concatenate([batch for own in ranks for batch in own])) == list(rows)


def test_an_item_with_5000_votes_does_not_inflate_other_batches():
    items = ["big"] * 5000 + ["a", "a", "b"]
    frame = pl.DataFrame(
        {"item": items, "rater": [*range(5000), 3, 9, 9], "label": [0] * 5001 + [1, 1]}
    )
    votes = load(frame)
    tokens = Tokens.of(Window(item, [2, 3], 1, False, False, 0) for item in range(3))
    spec = TrainingSpec(
        {"": Crowd(["9"], [2], [0.5, 0.5], Binary())}, Tokenizer({}, [], [], 0), {}, {}
    )
    batches = Batches(Split.of(votes), tokens, spec, 2)
    batch = batches[np.array([1, 0])]  # b, a
    assert batch.vote_item.tolist() == [0, 1, 1]
    assert batch.vote_rater.tolist() == [0, -1, 0]
    assert batch.vote_label.tolist() == [1, 0, 1]
    assert batch.majority.tolist() == [1, 1]
    filler = batches[np.array([], dtype=int)]
    assert (filler.item_weight.tolist(), filler.vote_item.tolist()) == ([0], [])


def test_targets_ignore_held_out_labels_and_evaluation_ignores_filters(votes):
    flipped = votes.with_columns(
        label=pl.when(split="train").then("label").otherwise(1 - pl.col("label"))
    )
    settings = {"aggregator": DawidSkene(), "soft": True, "top_raters": 4}
    first, second = (RaterDataModule.from_frame(frame, **settings) for frame in (votes, flipped))
    np.testing.assert_array_equal(*(data.split("train").targets[""] for data in (first, second)))
    assert first.split("train").questions.n_raters == 4
    assert first.split("test").questions.n_votes == 37 * 3


def test_majority_targets_are_shares_or_labels(votes):
    shares = dict(votes.group_by("item").agg(pl.col("label").mean()).rows())
    soft, hard = (RaterDataModule.from_frame(votes, soft=s).split("train") for s in (True, False))
    expected = np.array([shares[item] for item in soft.items["item"]])
    np.testing.assert_allclose(soft.targets[""], expected)
    np.testing.assert_array_equal(hard.targets[""], expected >= 0.5)


def test_a_second_run_reuses_tokens_and_labels_and_a_damaged_cache_is_rebuilt(
    cli, fit_args, tmp_path, monkeypatch
):
    monkeypatch.setenv("MARGINAL_ABUSE_CACHE", str(tmp_path / "cache"))
    assert cli(*fit_args(tmp_path / "a")).status == 0
    with monkeypatch.context() as patch:
        patch.setattr(Tokenizer, "encode", lambda *_: pytest.fail("tokenised again"))
        patch.setattr(MajorityVote, "fit", lambda *_: pytest.fail("aggregated again"))
        assert cli(*fit_args(tmp_path / "b")).status == 0
    for path in (tmp_path / "cache").rglob("*.npz"):
        path.write_bytes(path.read_bytes()[:99])
    assert cli(*fit_args(tmp_path / "c")).status == 0
    models = [Classifier.load_from_checkpoint(tmp_path / run / "best.ckpt") for run in "abc"]
    assert len({weights_hash(model) for model in models}) == 1


def test_objects_built_in_python_save_a_checkpoint_that_loads_weights_only(cli, labels, tmp_path):
    model = LabelModelPooling(aggregator=DawidSkene(), encoder="scratch")
    data = RaterDataModule(Source(labels), aggregator=DawidSkene())
    trainer = Trainer(max_epochs=1, accelerator="cpu", logger=False, enable_checkpointing=False)
    trainer.fit(model, data)
    trainer.save_checkpoint(tmp_path / "own.ckpt")
    loaded = Classifier.load_from_checkpoint(tmp_path / "own.ckpt")
    assert (type(loaded), weights_hash(loaded)) == (LabelModelPooling, weights_hash(model))
    assert cli("test", "--ckpt_path", tmp_path / "own.ckpt").status == 0
    strangers = RaterDataModule(Source("simulated:n_items=200"))
    with pytest.raises(UserError, match="no head for"):
        Trainer(max_epochs=1, logger=False, enable_checkpointing=False).fit(loaded, strangers)


def test_any_damage_to_a_cache_file_is_noticed(tmp_path, monkeypatch):
    monkeypatch.setenv("MARGINAL_ABUSE_CACHE", str(tmp_path))
    votes = simulate(n_items=20).annotations
    expected = cached_probabilities(MajorityVote(), votes)
    (path,) = tmp_path.rglob("*.npz")
    whole = path.read_bytes()
    for place in range(0, len(whole), 7):
        path.write_bytes(whole[:place] + bytes([whole[place] ^ 0x29]) + whole[place + 1 :])
        np.testing.assert_array_equal(cached_probabilities(MajorityVote(), votes), expected)
    np.savez(path, other=np.ones(3))
    np.testing.assert_array_equal(cached_probabilities(MajorityVote(), votes), expected)


def test_an_own_trainer_follows_seed_everything_and_restores_a_checkpoint(labels, tmp_path):
    def trainer(epochs=1):
        return Trainer(max_epochs=epochs, devices=1, logger=False, enable_checkpointing=False)

    def items(seed):
        seed_everything(seed)
        data = RaterDataModule(Source(labels), train_fraction=0.5)
        return data, data.split("train").items["item"].to_list()

    (data, first), (_, again), (_, other) = items(1), items(1), items(2)
    assert first == again != other
    fitting, model = trainer(), Baseline(encoder="scratch")
    fitting.fit(model, data)
    fitting.save_checkpoint(path := tmp_path / "own.ckpt")
    assert (data.seed, data.split("train").items["item"].to_list()) == (1, first)
    expected = fitting.test(model, data)
    assert trainer().test(Baseline(encoder="scratch"), items(1)[0], ckpt_path=path) == expected
    (longer := trainer(2)).fit(Baseline(encoder="scratch"), items(1)[0], ckpt_path=path)
    assert longer.global_step == 2 * fitting.global_step


def test_an_own_trainer_fits_a_pooling_on_a_first_step(trained, labels):
    model, data = TwoStep(first_step=str(trained / "best.ckpt")), RaterDataModule(Source(labels))
    data.setup("fit")
    model.load_first_step(data.questions.fingerprint)
    Trainer(devices=1, logger=False).validate(model, data)
    assert len(model.pool().weights) == 6


def test_labels_are_made_again_when_a_folder_that_the_aggregator_names_changes(tmp_path):
    class Reading(MajorityVote):
        fits = 0

        def __init__(self, encoder):
            super().__init__()
            self.encoder = encoder

        def fit(self, annotations):
            Reading.fits += 1
            return super().fit(annotations)

    votes = simulate(n_items=20).annotations
    for weights, fits in (("first", 1), ("first", 1), ("second", 2)):
        (tmp_path / "model.safetensors").write_text(weights)
        cached_probabilities(Reading(str(tmp_path)), votes)
        assert Reading.fits == fits
