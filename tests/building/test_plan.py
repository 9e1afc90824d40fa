"""What a build plans, for made-up paces. Nothing is timed."""

import math
from functools import cache

from hypothesis import given
from hypothesis import strategies as st

from marginal_abuse.building.plan import Pace, Planner
from marginal_abuse.data import Source, simulate
from marginal_abuse.data.splits import cross_fit_splits

SMALL = Pace("small", 6e-5, 6, 384, 64, "")
BASE = Pace("base", 5e-4, 12, 768, 64, "")


@cache
def labels(n_items, prevalence=0.25):
    questions = simulate(
        n_items=n_items, votes_per_item=1, prevalence=prevalence, specificity=0.99
    ).questions
    return cross_fit_splits(questions, Source(test_fraction=0), 4)


@given(
    n_items=st.sampled_from([200, 1500, 12_000]),
    seconds=st.floats(30, 20_000),
    slowness=st.floats(0.01, 10),
    longest=st.integers(8, 256),
    n_workers=st.sampled_from([1, 4]),
    n_unlabelled=st.sampled_from([0, 100, 1_000_000]),
)
def test_a_plan_fits_its_time(n_items, seconds, slowness, longest, n_workers, n_unlabelled):
    paces = [p._replace(seconds=p.seconds * slowness, longest=longest) for p in (SMALL, BASE)]
    planner = Planner(labels(n_items), n_workers)
    kept = [pace for pace, lacking in planner.screened(paces, seconds).items() if not lacking]
    spent = sum(map(planner.screening, kept))
    plan = planner.fine_tunings(kept[::-1], seconds - spent, n_unlabelled)
    assert (
        not kept
        or spent + sum(each.seconds for each in plan) + planner.shipping(kept[-1]) <= seconds
    )
    for settings, total, n_texts in plan:
        rounds = math.ceil(planner.n_held_out / n_workers)
        assert rounds * settings["trainer.max_time"]["seconds"] <= total + rounds
        assert settings["data.batch_size"] * settings["trainer.accumulate_grad_batches"] == 16
        assert n_texts <= n_unlabelled


def test_a_whole_small_encoder_comes_before_a_part_of_a_better_one():
    planner = Planner(labels(1500), 1)
    needed = planner.fine_tuning(BASE, math.inf).seconds
    first = planner.fine_tunings([BASE, SMALL], needed / 2)[0].settings
    assert (first["model.encoder"], first["model.frozen_layers"]) == ("small", 0)
    assert planner.fine_tunings([BASE, SMALL], 2 * needed)[0].settings["model.encoder"] == "base"


def test_folds_follow_the_time_and_the_size():
    def folds(questions, seconds):
        planner = Planner(questions, 1)
        planner.screened([SMALL], seconds)
        return planner.n_folds, planner.n_held_out

    assert [folds(labels(6000), seconds) for seconds in (100, 800, 5000)] == [
        (4, 4),
        (2, 2),
        (4, 4),
    ]
    assert folds(labels(12_000), 5000) == (4, 1)
    assert folds(labels(12_000, prevalence=0.01), 50_000) == (
        4,
        4,
    )  # one fold has too few positives
