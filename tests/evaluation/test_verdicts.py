"""A threshold stays chosen, and a verdict is true."""

import json

import numpy as np
import polars as pl
import pytest
from scipy.special import expit
from sklearn.metrics import precision_score, recall_score

from marginal_abuse import shipping
from marginal_abuse.data import Source, assign_splits, load_questions
from marginal_abuse.data.history import History
from marginal_abuse.data.suggested_rows import CAME_LATER
from marginal_abuse.errors import UserError
from marginal_abuse.evaluation import Assessment, Target
from marginal_abuse.runs import RunFolder
from marginal_abuse.shipping.run_predictions import current_evaluation, run_assessment
from marginal_abuse.tasks import Binary, Classes
from tests.evaluation.synthetic import SEVERITY, asked, hatecheck, predictions, scored, write_run


@pytest.fixture
def run(tmp_path):
    return write_run(tmp_path / "run")


def stored(folder):
    return json.loads((folder / "evaluation.json").read_text(encoding="utf-8"))


def shipped(run):
    found = current_evaluation(RunFolder(run))
    return found.target, found.thresholds, found.calibrators, found.status, found.public_groups


def table(**columns):
    n_items = len(next(iter(columns.values())))
    return pl.DataFrame({"item": [f"i{k}" for k in range(n_items)], **columns})


# A threshold stays chosen


@pytest.mark.parametrize(
    "target", ["", "--target_precision 0.8", "--target_precision 0.5 --prevalence 0.1"]
)
def test_looking_changes_nothing_that_is_shipped(cli, run, target):
    predictions(seed=2, noise=3).table["item", "score"].write_csv(run / "vendor.csv")
    cli("evaluate", run, "--groups", "about", *target.split())
    before = shipped(run)
    for flags in (["--slices", "forum", "--against", run / "vendor.csv"], ["--prevalence", 0.02]):
        result = cli("evaluate", run, *flags)
        assert result.status == 0
        assert shipped(run) == before
    at_threshold = stored(run / "evaluation")["threshold"]["test"]
    true, false = 0.02 * at_threshold["recall"], 0.98 * at_threshold["false_positive_rate"]
    assert f"At 2% prevalence, precision is {true / (true + false):.1%}" in result.out


def test_only_a_new_target_moves_the_threshold(cli, run):
    cli("evaluate", run, "--target_precision", 0.8)
    before = shipped(run)
    refused = cli("evaluate", run, "--confidence", 0.8)
    assert (refused.status, shipped(run)) == (2, before)
    cli("evaluate", run, *refused.err.split("give: ")[1].split())
    target, thresholds, *_ = shipped(run)
    assert target == Target(precision=0.8, confidence=0.8)
    assert thresholds[""] < before[1][""]


@pytest.mark.parametrize("column", ["gold", "expert"])
def test_answers_in_the_list_of_changed_items_are_never_lost(cli, run, column):
    shipping.evaluate(run, against=predictions(seed=2, noise=3).table["item", "score"])
    sheet = run / "evaluation/changed.csv"
    pl.read_csv(sheet).with_columns(pl.lit("yes").alias(column)).write_csv(sheet)
    result = cli("evaluate", run)
    assert (result.status, "may hold answers" in result.err) == (2, True)
    assert (pl.read_csv(sheet)[column] == "yes").all()


# Precision and recall together


def test_the_headline_gives_precision_and_recall(run):
    found = shipping.evaluate(run, target_precision=0.8)
    test = predictions(seed=2)
    flagged = found.calibrators[""](test.scores) >= found.threshold
    precision, recall = (score(test.labels, flagged) for score in (precision_score, recall_score))
    assert found.verdict.headline == (
        f"Fit to ship for 80% precision. On test, {precision:.1%} of its flags are right "
        f"(precision), and it catches {recall:.1%} of the positives (recall)."
    )


def test_the_headline_of_several_decisions_gives_their_range():
    tasks = {"hate": Binary(), "severity": SEVERITY}
    found = Assessment(asked(tasks, 400, 1), asked(tasks, 400, 2), Target(recall=0.7)).result()
    recalls = [decision.threshold.test["recall"] for decision in found.decisions]
    assert f"catches {min(recalls):.1%} to {max(recalls):.1%} of" in found.verdict.headline


@pytest.mark.parametrize(("n_clear", "status"), [(55, "unfit"), (85, "unproven"), (150, "fit")])
def test_a_threshold_that_catches_under_a_tenth_is_never_fit(cli, tmp_path, n_clear, status):
    labels = np.r_[np.ones(n_clear), np.tile([0, 1], 1000 - n_clear), np.zeros(1500)].astype(int)
    items = scored(labels, np.linspace(0.99, 0.01, len(labels)))
    result = cli("evaluate", write_run(tmp_path, items, items), "--target_precision", 0.9)
    assert stored(tmp_path / "evaluation")["verdict"]["status"] == status
    assert "What each target would catch" in result.out
    assert ("To catch more, try" in result.out) == (status != "fit")


def test_with_no_threshold_the_reason_names_a_target_that_would_get_one():
    items = predictions(seed=1, noise=2)
    [decision] = Assessment(items, items, Target(precision=0.97)).result().decisions
    assert decision.threshold.value is None
    assert "These data support a target of" in decision.threshold.reason


@pytest.mark.parametrize(("gap", "is_like_chance"), [(0.3, True), (2, False)])
def test_flags_that_are_as_good_as_random_get_a_caution(gap, is_like_chance):
    labels = np.arange(600) % 3 == 0
    noise = np.random.default_rng(0).normal(size=600)
    items = scored(labels.astype(int), expit(noise + gap * labels))
    actions = [{"name": "review", "recall": 0.9}, {"name": "log", "recall": 0.95}]
    for target in (Target(recall=0.9), Target(actions=actions)):
        found = Assessment(items, items, target).result()
        assert found.status == "fit"
        assert ("the 33% that random flags" in " ".join(found.verdict.cautions)) == is_like_chance


def test_a_new_target_keeps_the_prevalence(cli, run):
    cli("evaluate", run, "--target_precision=0.5", "--prevalence=0.1")
    assert "prevalence of 10%" in cli("evaluate", run, "--target_precision=0.6").err
    kept = shipped(run)
    assert kept[0] == Target(precision=0.6, prevalence=0.1)
    cli("evaluate", run, "--target_precision=0.6", "--prevalence=0.1")
    assert shipped(run) == kept


def test_slices_are_printed_if_they_are_asked_for(cli, run):
    assert "games" not in cli("evaluate", run).out
    assert "games" in cli("evaluate", run, "--slices=forum").out


# Items with no score


@pytest.fixture
def gaps(tmp_path):
    """A scorer that is nearly perfect where it answers, and refuses four positives in five."""
    rng = np.random.default_rng(0)
    labels = (rng.random(1500) < 0.4).astype(int)
    scores = expit(6 * labels - 3 + rng.normal(size=1500))
    scores[(labels == 1) & (rng.random(1500) < 0.8)] = np.nan
    table(label=labels).with_columns(rater=pl.lit("a")).write_csv(tmp_path / "labels.csv")
    table(score=scores).fill_nan(None).write_csv(tmp_path / "scores.csv")
    return "--scores", tmp_path / "scores.csv", tmp_path / "labels.csv", "--out", tmp_path


def test_items_with_no_score_are_asked_about(cli, gaps, tmp_path):
    result = cli("evaluate", *gaps, "--target_recall", 0.9)
    assert result.status == 2
    assert "--missing unflagged" in result.err
    assert not (tmp_path / "evaluation.json").exists()


def test_items_that_count_as_unflagged_are_missed(cli, gaps, tmp_path):
    result = cli("evaluate", *gaps, "--target_recall", 0.9, "--missing", "unflagged")
    assert "Not fit to ship for 90% recall" in result.out
    assert "reversed" not in result.out
    cli("evaluate", *gaps, "--target_precision", 0.9, "--missing", "unflagged")
    found = stored(tmp_path)
    assert found["verdict"]["status"] == "fit"
    assert found["validation"]["n_items"] + found["test"]["n_items"] == 1500
    assert found["threshold"]["test"]["recall"] == pytest.approx(0.2, abs=0.04)


@pytest.mark.parametrize("mark", [",", ".", " "])
def test_ids_that_a_spreadsheet_has_formatted_do_not_pass_for_missing(tmp_path, mark):
    items = predictions(200).table.with_columns(item=pl.int_range(900, 1100).cast(str))
    votes = items.select("item", "label", rater=pl.lit("a"))
    scores = items.select(pl.col("item").str.replace(r"^1", f"1{mark}"), "score")
    with pytest.raises(UserError, match="thousands separators"):
        shipping.evaluate(votes, scores=scores, missing="unflagged", out=tmp_path)


def test_training_items_need_no_score(tmp_path):
    items = predictions(300).table.with_columns(split=np.repeat(["train", "val", "test"], 100))
    votes = items.select("item", "split", "label", rater=pl.lit("a"))
    found = shipping.evaluate(votes, scores=items["item", "score"][100:], out=tmp_path)
    assert found.test["n_items"] == 100


def test_grades_with_no_score_count_as_unflagged_on_every_decision(tmp_path):
    items = asked({"": SEVERITY}, 400).table
    votes = items.select(
        "item", rater=pl.lit("a"), label=pl.Series(SEVERITY.classes)[items["label"]]
    )
    scores = items.select("item", "^p_.*$")[::2]
    found = shipping.evaluate(
        votes, scores=scores, grades=SEVERITY.classes, missing="unflagged", out=tmp_path
    )
    assert all(0.2 < decision.threshold.test["recall"] < 0.6 for decision in found.decisions)


def test_a_rivals_items_with_no_score_count_as_unflagged(run):
    test = predictions(seed=2)
    answers = test.table.select("item", score="label").filter(pl.int_range(600) % 2 == 0)
    theirs = shipping.evaluate(run, against=answers, missing="unflagged").against["decisions"]
    assert theirs["theirs"]["recall"] == test.labels[::2].sum() / test.labels.sum()


def test_a_rival_with_no_threshold_flags_no_item_that_it_did_not_score(run):
    few = predictions(seed=2).table["item", "score"][:40]
    found = shipping.evaluate(run, against=few, missing="unflagged", target_precision=0.5)
    flags = found.against["decisions"]
    assert flags["ours"]["n_flagged"] > 320  # so flagging all 600 would be nearer to it
    assert flags["theirs"]["n_flagged"] == 40


def test_a_threshold_that_flags_all_of_validation_flags_no_unscored_test_item(tmp_path):
    labels = np.arange(600) % 3 == 0
    votes = table(label=labels.astype(int), split=["val"] * 300 + ["test"] * 300, rater=["a"] * 600)
    scores = table(score=np.arange(450) % 2)
    options = {"missing": "unflagged", "target_recall": 0.9, "out": tmp_path}
    [found] = shipping.evaluate(votes, scores=scores, **options).decisions
    assert (found.threshold.test["recall"], found.threshold.original) == (0.5, 0)


@pytest.mark.parametrize("target", [{"target_precision": 0.8}, {"target_recall": 0.8}])
def test_separable_scores_are_cut_in_the_gap(tmp_path, target):
    labels = (np.arange(600) % 3 == 0).astype(int)
    scores = table(score=0.8 * labels + np.random.default_rng(0).uniform(0.001, 0.199, 600))
    votes = table(label=labels).with_columns(rater=pl.lit("a"))
    [decision] = shipping.evaluate(votes, scores=scores, out=tmp_path, **target).decisions
    assert decision.threshold.test["f1"] == 1
    assert decision.threshold.original == 0.5


# New test items


@pytest.mark.parametrize(("noise", "status"), [(0.8, "fit"), (12, "unfit")])
def test_new_test_items_are_judged_apart(noise, status):
    old, new = predictions(1500, seed=2), predictions(120, seed=3, noise=noise)
    items = pl.concat([old.table, new.table.with_columns(item="new" + pl.col("item"))])
    test = type(old)(items, old.metadata).with_columns(**{CAME_LATER: np.arange(1620) >= 1500})
    [found] = Assessment(predictions(seed=1), test, Target(precision=0.8)).result().decisions
    assert found.threshold.test["precision"] > 0.8
    assert found.verdict.status == status
    flagged = found.calibrator(new.scores) >= found.threshold.value
    precision = precision_score(new.labels, flagged)
    assert found.new_items["decisions"]["precision"] == precision
    assert (f"{precision:.1%}" in found.verdict.headline) == (status == "unfit")
    assert CAME_LATER not in found.slices


def test_an_earlier_model_shows_which_items_are_new_and_the_verdict_remembers(tmp_path):
    old, new = predictions(1500, seed=2), predictions(120, seed=3, noise=12)
    earlier = RunFolder(write_run(tmp_path / "earlier", test=old))
    # As in release 0.1, only its predictions tell of some of its test items.
    History.of(old.table[:1000].with_columns(split=pl.lit("test"))).save(earlier.history)
    added = new.table.with_columns(item="new" + pl.col("item"), text="new" + pl.col("text"))
    run = write_run(tmp_path / "run", test=type(old)(pl.concat([old.table, added]), old.metadata))
    assert shipping.evaluate(run, target_precision=0.8).status == "fit"
    for options in ({"against": earlier}, {}):
        [found] = shipping.evaluate(run, **options).decisions
        assert (found.verdict.status, found.new_items["n_items"]) == ("unfit", 120)


# Gold labels


def labelled_by_a_model(n_gold):
    """Return simulated votes that flag too much, scores that follow them, and the true labels."""
    rng = np.random.default_rng(0)
    harm = rng.normal(size=3000)
    votes = table(label=(harm > 0).astype(int)).with_columns(rater=pl.lit("model"))
    scores = table(score=expit(3 * harm + rng.normal(size=3000) / 2))
    return votes, scores, table(label=(harm > 0.6).astype(int))[:n_gold]


def test_no_model_is_fit_while_the_gold_items_disagree(tmp_path):
    votes, scores, gold = labelled_by_a_model(600)
    found = shipping.evaluate(votes, scores=scores, gold=gold, target_precision=0.8, out=tmp_path)
    assert found.decisions[0].threshold.test["precision"] > 0.8
    assert found.status == "unproven"
    assert "--gold_sample random" in " ".join(found.verdict.cautions)


@pytest.mark.parametrize(("n_gold", "status"), [(600, "fit"), (60, "unproven")])
def test_a_random_sample_of_gold_sets_the_threshold_if_it_is_enough(tmp_path, n_gold, status):
    votes, scores, gold = labelled_by_a_model(n_gold)
    found = shipping.evaluate(
        votes, scores=scores, gold=gold, gold_sample="random", target_precision=0.8, out=tmp_path
    )
    [decision] = found.decisions
    assert (found.status, decision.threshold.by_experts) == (status, status == "fit")
    assert decision.gold["n_items"] == pytest.approx(n_gold / 2, rel=0.25)
    truth = labelled_by_a_model(3000)[2]["label"]
    precision = precision_score(truth, scores["score"] >= decision.threshold.original)
    assert (precision > 0.8) == (status == "fit")


def test_gold_that_is_too_little_to_set_the_threshold_checks_it_in_both_splits():
    def with_gold(items, gold):
        sample = items.with_columns(gold=pl.Series(gold).extend_constant(None, 600 - len(gold)))
        return type(items)(sample.table, items.metadata | {"gold_sample": "random"})

    validation, test = (
        type(items)(items.table.sort("score", descending=True), items.metadata)
        for items in (predictions(seed=1), predictions(seed=2))
    )
    for answers, status in (([1] * 6, "fit"), ([1, 0] * 3, "unproven")):
        pair = with_gold(validation, answers), with_gold(test, [1] * 4)
        assert Assessment(*pair, Target(precision=0.8)).result().status == status


def test_new_items_are_judged_by_the_labels_that_set_the_threshold():
    def strictly(items):
        marked = items.with_columns(gold=(items.soft_labels == 1).astype(int))
        return type(items)(marked.table, items.metadata | {"gold_sample": "random"})

    test = strictly(predictions(1500, 2)).with_columns(**{CAME_LATER: np.arange(1500) < 700})
    found = Assessment(strictly(predictions(1500, 1)), test, Target(recall=0.8)).result()
    assert found.decisions[0].new_items["n_positive"] == test.table["gold"][:700].sum()
    assert found.status == "fit"


def test_more_random_gold_moves_no_gold_item():
    def splits(n_gold):
        votes, _, gold = labelled_by_a_model(n_gold)
        labels = load_questions(votes, gold=gold)
        items = assign_splits(labels, Source(gold_sample="random")).items
        return dict(items.join(gold, "item", "semi")["item", "split"].rows())

    assert set(splits(100).values()) == {"val", "test"}
    assert splits(100).items() < splits(200).items()


def test_a_gold_group_keeps_its_half_when_it_gains_an_item():
    votes, _, gold = labelled_by_a_model(40)
    votes = votes[:200].with_columns(thread="item")
    more = pl.concat([votes, votes.with_columns(item=pl.col("item").str.slice(1))])
    source = Source(gold_sample="random", group="thread")
    before, after = (
        assign_splits(load_questions(rows, gold=gold, group="thread"), source).items
        for rows in (votes, more)
    )
    assert set(before["item", "split"].rows()) < set(after["item", "split"].rows())


def test_gold_that_evaluate_was_given_still_counts_when_it_is_not_given_again(run):
    test = predictions(seed=2)
    strict = test.table.select("item", label=(pl.col("soft_label") == 1).cast(pl.Int8))
    assert shipping.evaluate(run, target_precision=0.8).status == "fit"
    assert shipping.evaluate(run, gold=strict).status == "unproven"
    again = shipping.evaluate(run, slices=["forum"])
    assert (again.status, again.decisions[0].gold["n_items"]) == ("unproven", 600)
    assert run_assessment(RunFolder(run)).test.has_gold.all()  # as `export` tests int8


def test_kept_gold_goes_with_an_items_text_and_not_with_its_id(run):
    test = predictions(seed=2)
    shipping.evaluate(run, gold=test.table["item", "label"])
    texts = test.table["text"].scatter(range(100, 600), "new " + test.table["text"][100:])
    write_run(run, test=test.with_columns(text=texts))
    assert run_assessment(RunFolder(run)).test.has_gold.sum() == 100
    write_run(run, test=test.with_columns(item="new" + test.table["item"]))
    assert not run_assessment(RunFolder(run)).test.has_gold.any()


def test_a_model_that_misses_all_of_six_gold_positives_is_not_fit(run):
    missed = predictions(seed=2).table.sort("score")[:6].select("item", label=1)
    assert shipping.evaluate(run, target_precision=0.8, gold=missed).status == "unproven"


# Other looks


def test_hatecheck_that_evaluate_was_given_still_counts(run, tmp_path):
    hatecheck().save(tmp_path / "predictions.parquet")
    shipping.evaluate(run, hatecheck=tmp_path)
    assert run_assessment(RunFolder(run)).hatecheck.table.equals(hatecheck().table)


def test_classes_with_a_harmless_one_are_compared(tmp_path):
    task = Classes(("fine", "abuse", "spam"), "fine")
    val, test = (asked({"": task}, 200, seed) for seed in (1, 2))
    theirs = test.table.select("item", "^p_.*$")
    against = shipping.evaluate(write_run(tmp_path, val, test), against=theirs).against
    assert against["pr_auc"]["difference"] == pytest.approx(0)
    estimates = test.resampler(1).estimates
    worked_out, given = (
        estimates(test.decision_scores, probabilities)["cross_entropy"].value
        for probabilities in (None, test.probabilities)
    )
    assert worked_out == pytest.approx(given)


def test_a_headline_says_if_its_figures_leave_out_a_decision(tmp_path):
    tasks = {"common": Binary(), "hard": Binary()}
    val, test = (asked(tasks, 400, seed) for seed in (1, 2))
    val = val.with_columns(**{"hard.score": 1 - val.table["hard.score"]})
    found = Assessment(val, test, Target(precision=0.8)).result()
    assert found.thresholds["hard"] is None
    assert "On test, where there is a threshold," in found.verdict.headline


# Which items the figures are from


@pytest.mark.parametrize("tasks", [{"": Binary()}, {"slur on test day": Binary(), "x": Binary()}])
@pytest.mark.parametrize(
    ("model", "opening"),
    [({"out_of_fold": True}, "In cross-validation"), ({"model_id": "abc"}, "On the new labels")],
)
def test_a_verdict_names_its_own_evidence_and_rewords_no_name(tasks, model, opening):
    items = asked(tasks, 200, **model)
    verdict = Assessment(items, items, Target(recall=0.7), slices=()).result().verdict
    said = " ".join([verdict.headline, *verdict.grounds, *verdict.cautions])
    assert f" {opening}, " in verdict.headline
    assert "test split" not in said
    assert all(name in said for name in tasks)


def test_a_threshold_of_zero_flags_no_unscored_item_in_any_figure():
    labels = np.arange(90) % 3 // 2
    is_unscored = np.arange(90) >= 60
    test = scored(labels, 0.5 * ~is_unscored, unscored=is_unscored, gold=labels, part=["a"] * 90)
    splits = Assessment(scored(labels, np.full(90, 0.5)), test, Target(recall=0.8), slices=["part"])
    [found] = splits.result().decisions
    assert found.threshold.value == 0
    figures = found.threshold.test, found.gold["experts"]["decisions"], *found.slices["part"]
    assert [each["n_flagged"] for each in figures] == [60] * 3
    assert found.mistakes["n_false_negatives"] == 10
    assert sum(splits.result().posts["counts"]["allow"]) == pytest.approx(1000 / 3)
