import json

import numpy as np
import polars as pl
import pytest
from scipy.stats import ttest_1samp

from marginal_abuse.audit import audit

# Calderon, Reichart and Dror (2025): the winning rate and advantage probability at epsilon 0.1.
PUBLISHED = {
    "gemini_flash": (0.7, 0.91),
    "gemini_pro": (0.9, 0.94),
    "gpt-4o": (0.9, 0.93),
    "llama-31": (0.6, 0.89),
    "gpt-4o-mini": (0.5, 0.90),
    "mistral-v03": (0.1, 0.81),
}


def long(columns):
    """A row a vote, from each rater's labels, in which -1 is no vote."""
    table = pl.DataFrame(columns).with_row_index("item")
    rows = table.unpivot(index="item", variable_name="rater", value_name="label")
    return rows.filter(pl.col("label") >= 0)


def people(matrix):
    return {f"p{number}": column for number, column in enumerate(matrix.T)}


def test_the_published_results(cli, real_data, tmp_path):
    labels = real_data / "alt_test" / "cebab_aspects.csv"
    options = ["--candidates", ",".join(PUBLISHED), "--epsilon", 0.1, "--methods=majority"]
    result = cli("audit", *options, labels, "--out", tmp_path)
    summary = json.loads((tmp_path / "audit.json").read_text())
    for name, (rate, advantage) in PUBLISHED.items():
        found = summary["candidates"][name]
        assert found["winning_rate"] == pytest.approx(rate)
        assert round(found["advantage_probability"], 2) == advantage
        assert found["passed"] == (rate >= 0.5)
    assert summary["n_raters"] == 10
    assert "5 of 6 candidates could stand in" in result.out
    assert "candidate-table" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize("grades", [None, [0, 1, 2, 3]])
def test_it_matches_the_definition_worked_item_by_item(honest_votes, grades):
    matrix, _ = honest_votes(150, 6, shares=(0.4, 0.3, 0.2, 0.1), slip=0.5)
    matrix[np.random.default_rng(1).random(matrix.shape) < 0.35] = -1
    matrix[25:, 4] = -1  # too few items to be compared
    humans, model = matrix[:, :5], matrix[:, 5]
    frame = long(people(humans) | {"model": model})
    found = audit(frame, [], candidates="model", epsilon=0.2, grades=grades).summary["candidates"]

    def fit(answer, rest):
        return -np.sqrt(np.mean((rest - answer) ** 2)) if grades else np.mean(rest == answer)

    rows, p_values = found["model"]["raters"], []
    assert [row["rater"] for row in rows] == ["p0", "p1", "p2", "p3"]
    for rater, row in enumerate(rows):
        pairs = [
            (fit(votes[rater], rest[rest >= 0]), fit(answer, rest[rest >= 0]))
            for votes, answer in zip(humans, model, strict=True)
            if min(votes[rater], answer, (rest := np.delete(votes, rater)).max()) >= 0
        ]
        own, theirs = np.array(pairs).T
        assert row["candidate_wins"] == pytest.approx(np.mean(theirs >= own))
        p_values.append(ttest_1samp(np.sign(own - theirs), 0.2, alternative="less").pvalue)
    harmonic = sum(1 / k for k in range(1, 5))
    assert max(row["p"] for row in rows) == pytest.approx(min(max(p_values) * harmonic, 1))


def test_candidates_change_no_other_figure_even_with_an_answer_of_their_own(honest_votes):
    matrix, truth = honest_votes(120, 4)
    humans = long(people(matrix[:110])).cast({"label": pl.String})
    model = long({"model": truth}).with_columns(
        label=pl.when(pl.col("item") < 3).then(pl.lit("I cannot help")).otherwise("label")
    )
    gold = {item: truth[item] for item in range(50)}
    both = audit(pl.concat([humans, model, model[:5]]), ["majority"], candidates="model", gold=gold)
    alone = audit(humans, ["majority"], gold=gold)
    assert both.raters.equals(alone.raters)
    assert both.items.equals(alone.items)
    differing = {key for key in alone.summary if both.summary[key] != alone.summary[key]}
    assert differing == {"candidates", "findings", "dropped"}
    found = both.summary["candidates"]["model"]
    assert found["passed"]
    assert found["gold_accuracy"] == 47 / 50


def test_a_pass_is_doubted_where_always_saying_no_passes_too(honest_votes):
    matrix, truth = honest_votes(600, 4, shares=(0.97, 0.03), slip=0.05)
    result = audit(long(people(matrix) | {"lazy": 0 * truth}), [], candidates="lazy")
    found = result.summary["candidates"]["lazy"]
    assert (found["passed"], found["constant_passes"], found["sensitivity"]) == (True, True, 0)
    assert result.summary["findings"][0]["headline"].startswith("A candidate's pass says little")


def test_a_candidate_must_pass_every_question(cli, honest_votes, tmp_path):
    (hate, truth), (spam, _) = honest_votes(200, 4), honest_votes(200, 4, seed=1)
    few = np.where(np.arange(200) < 20, truth, -1)
    votes = [long(people(own) | {"model": truth, "few": few}) for own in (hate, spam)]
    votes[0].rename({"label": "hate"}).with_columns(spam=votes[1]["label"]).write_csv(
        path := tmp_path / "votes.csv"
    )
    options = ["--label=[hate,spam]", "--candidates=[model,few]", "--methods=majority"]
    result = cli("audit", path, *options, "--out", tmp_path)
    summary = json.loads((tmp_path / "audit.json").read_text())
    assert summary["questions"]["hate"]["candidates"]["model"]["passed"]
    model, few = summary["candidates"].values()
    assert (model["passed"], model["failed_on"], model["winning_rate"]) == (False, ["spam"], 0)
    assert (few["passed"], few["winning_rate"]) == (False, None)
    assert "spam: Candidates" in result.out


@pytest.mark.parametrize(
    ("option", "cause"),
    [
        ("--candidates=gpt", "'gpt' has no votes"),
        ("--candidates=a,b", "Only candidates voted"),
        ("--epsilon=10", "below 1"),
        ("--epsilon=nan", "epsilon"),
    ],
)
def test_mistakes_are_named(cli, tmp_path, option, cause):
    (path := tmp_path / "votes.csv").write_text("item,rater,label\n1,a,0\n1,b,1\n2,a,0\n")
    result = cli("audit", path, option)
    assert result.status == 2
    assert cause in result.err
