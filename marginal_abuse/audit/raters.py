"""The rater table: verdicts, strictness, and rates against the other raters with their intervals.

A strict rater votes higher than the others do on the very same items, and a lenient one lower. A
vote is a number there: 0 or 1 for a yes/no question, and the grade's position on a scale.

`verdicts.py` explains skill, and which raters are flagged as poor. A camp is a set of raters who
share a view.
"""

import numpy as np
import polars as pl
from scipy.special import ndtri, stdtrit

from marginal_abuse.audit.agreement import Others, divide_or_nan, share_with_interval
from marginal_abuse.audit.camps import find_camps
from marginal_abuse.audit.verdicts import FALSE_ALARM, judge_raters
from marginal_abuse.data.annotations import Annotations, Floats, Ints, Mask, Questions
from marginal_abuse.stats.rater_groups import RaterEffects

LEAN_ODDS = 1.5  # a smaller gap in the odds of a positive vote is not worth a name
LEAN_DEVIATIONS = 0.2  # about the same gap on a scale, in standard deviations of all votes
_PRIOR_VOTES = 4  # a rater's own spread is mixed with this many votes of the crowd's

Columns = dict[str, np.ndarray]


def flagged_raters(annotations: Annotations | Questions) -> list[str]:
    """Return the ids of the raters whom `audit` would flag on any question, sorted."""
    flagged: set[str] = set()
    for votes in Questions.of(annotations).votes.values():
        if votes.n_votes:
            flagged.update(judge_raters(votes, find_camps(votes)).filter("flagged")["rater"])
    return sorted(flagged)


def rater_table(annotations: Annotations, camps: Ints) -> pl.DataFrame:
    """Return a row for each of `annotations.raters`, in their order, as in raters.csv.

    `camps` is from `find_camps`. The columns are those of `judge_raters`, and:

    - `rank` (1 is the best), `group` (their camp, or null) and `n_votes`.
    - `n_compared`, their votes on which the other unflagged raters have a majority, and
      `agreement`, the share of those that match it.
    - For yes or no: `positive_rate`, and `sensitivity` and `specificity` against that majority.
    - For grades: `within_one`, the share within one grade of the others' median.
    - For both, the columns of `_strictness`. A `consistent` verdict may become its `strict` or
      `lenient`.
    - `n_repeated`, the items that they saw more than once, and `repeat_consistency`, the share of
      those that they always answered alike.

    Each rate in that list has a 95% interval, as `<name>_low` and `<name>_high`.
    """
    judged = judge_raters(annotations, camps)
    others = Others(annotations, ~judged["flagged"].to_numpy())
    majority = others.majority()
    labels = annotations.label_index
    compared = majority >= 0
    agrees = majority == labels

    def rate(name: str, hit: Mask, among: Mask) -> Columns:
        """Return each rater's share of hits in the votes `among`, and its interval."""
        hits = annotations.sum_by_rater(hit & among)
        total = annotations.sum_by_rater(among)
        return share_with_interval(name, hits, total)

    columns = rate("agreement", agrees, compared)
    verdicts = judged["verdict"]
    if annotations.is_binary or annotations.ordered:
        lean, figures = _strictness(others)
        verdicts = verdicts.zip_with(verdicts != "consistent", pl.Series(lean))
    if annotations.ordered:
        columns |= rate("within_one", abs(majority - labels) <= 1, compared) | figures
    elif annotations.is_binary:
        columns |= rate("positive_rate", labels == 1, labels >= 0) | figures
        columns |= rate("sensitivity", agrees, majority == 1)
        columns |= rate("specificity", agrees, majority == 0)

    repeated = alike = np.zeros(annotations.n_raters, dtype=int)
    if (repeats := annotations.report.repeats) is not None and len(repeats):
        repeated, alike = (
            pl.Series(annotations.raters)
            .replace_strict(repeats["rater"], repeats[name], default=0, return_dtype=pl.Int64)
            .to_numpy()
            for name in ("repeated", "consistent")
        )
    columns |= {"n_repeated": repeated} | share_with_interval("repeat_consistency", alike, repeated)

    # Rounded, so that the order of a floating-point sum cannot decide a rank.
    merit = judged["skill"].round(6) - 100 * judged["flagged"].cast(int)
    table = {
        "rank": merit.rank("min", descending=True),
        "rater": annotations.raters,
        "verdict": verdicts,
        "flagged": judged["flagged"],
        "group": pl.Series(camps).replace(0, None),
        "n_votes": annotations.votes_per_rater(),
        **judged.drop("verdict").to_dict(),
        "n_compared": annotations.sum_by_rater(compared).astype(int),
    }
    return pl.DataFrame(table | columns).fill_nan(None)


def _strictness(others: Others) -> tuple[np.ndarray, Columns]:
    """Return `strict`, `lenient` or `consistent` for each rater, and the columns behind that.

    For yes or no, the column is `others_positive_rate` on the rater's shared items. For grades,
    they are `mean_grade` and `others_mean_grade` on those items, and the columns of `_shifts`.
    """
    votes = others.annotations
    size = others.size
    n_shared = others.n_shared
    grade = votes.label_index * others.shared
    divisor = size.clip(1)
    total = others.total(votes.label_index)
    squares = others.total(votes.label_index**2)
    mine = votes.sum_by_rater(grade)
    theirs = votes.sum_by_rater(total / divisor)

    # The variance of `mine − theirs` if each item's votes were dealt to its raters at random.
    spread = (size + 1) * (squares + grade**2) - (total + grade) ** 2
    variance = votes.sum_by_rater(spread / divisor**2)
    tail = FALSE_ALARM / 2 / votes.n_raters
    sure = abs(mine - theirs) > -ndtri(tail) * np.sqrt(variance)
    if votes.is_binary:
        more = mine * (n_shared - theirs)
        fewer = theirs * (n_shared - mine)
        large = (more > LEAN_ODDS * fewer) | (fewer > LEAN_ODDS * more)
        columns = {"others_positive_rate": divide_or_nan(theirs, n_shared)}
    else:
        large, shifts = _shifts(others, grade - total / divisor, tail)
        columns = {
            "mean_grade": divide_or_nan(mine, n_shared),
            "others_mean_grade": divide_or_nan(theirs, n_shared),
            **shifts,
        }
    lean = np.where(mine > theirs, "strict", "lenient")
    return np.where(sure & large, lean, "consistent"), columns


def _shifts(others: Others, gaps: Floats, tail: float) -> tuple[Mask, Columns]:
    """Return which raters grade clearly above or below the others, and columns of the gaps.

    `gaps` has each vote's grade less the others' mean. The columns are `shift`, a rater's mean of
    those, and its 95% interval, `shift_low` and `shift_high`. `tail` is the chance of a false alarm
    allowed for each rater, in each direction.
    """
    votes = others.annotations
    n_shared = others.n_shared
    shift = divide_or_nan(votes.sum_by_rater(gaps), n_shared)
    squares = votes.sum_by_rater(np.where(others.shared, gaps - shift[votes.rater_index], 0) ** 2)
    # A few votes that all match the others' do not show that the rater's gap never varies.
    usual = gaps @ gaps / max(n_shared.sum(), 1)
    freedom = n_shared - 1 + _PRIOR_VOTES
    error = np.sqrt(divide_or_nan((squares + _PRIOR_VOTES * usual) / freedom, n_shared))

    least = np.maximum(LEAN_DEVIATIONS * votes.label_index.std(), -stdtrit(freedom, tail) * error)
    # Beside one very strict colleague everybody looks lenient, so the typical rater must agree.
    large = (abs(shift) > least) & (np.sign(shift) * _levels(others) > least)
    margin = stdtrit(freedom, 0.975) * error
    return large, {"shift": shift, "shift_low": shift - margin, "shift_high": shift + margin}


def _levels(others: Others) -> Floats:
    """Return each rater's level above the median rater's, from vote = item + rater + noise."""
    votes = others.annotations
    used = others.trusted & others.shared
    if not used.any():
        return np.zeros(votes.n_raters)
    design = RaterEffects(votes.item_index[used], votes.rater_index[used], votes.n_raters, ridge=1)
    levels = design.of(votes.label_index[used] * 1.0)
    return levels - np.median(levels[design.information > 0])
