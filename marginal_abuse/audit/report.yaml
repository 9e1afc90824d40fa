# The fixed wording and table layouts of report.py.

# The words that depend on the kind of question:
#   tie: What becomes of a tie.
#   camp: A format for how a camp of raters votes.
#   vote: What the plain vote is called.
#   alpha: What the measure of agreement is called.
#   rates: The last columns of the terminal's table of raters.
words:
  binary:
    tie: counts as positive
    camp: " votes positive on {positive_rate:.0%} of items"
    vote: majority vote
    alpha: Krippendorff's alpha
    rates:
      "#Says yes": "{positive_rate:.0%}"
      "#Agrees on yes": "{sensitivity:.0%}"
      "#Agrees on no": "{specificity:.0%}"
  classes:
    tie: goes to the last class
    camp: ""
    vote: majority vote
    alpha: Krippendorff's alpha
    rates:
      "#Agreement": "{agreement:.0%}"
  grades:
    tie: between the two middle votes goes to the higher grade
    camp: " gives a mean grade of {mean_grade:.2f}, where the lowest is 0"
    vote: the median vote
    alpha: Krippendorff's ordinal alpha
    rates:
      "#Within one grade": "{within_one:.0%}"
      "#Grades above others": "{shift:+z.2f}"

# Each table's columns, as `Table.formatted` takes them: a name, which starts with # for figures,
# and the format of a cell, or those of its text and its interval.
columns:
  questions:
    Question: "{name}"
    Kind: "{kind}"
    "#Items": "{n_items:,}"
    "#Positive": "{positive:.1%}"
    "#Agreement (alpha)": "{krippendorff_alpha:z.2f}"
    "#Vote right on gold": "{gold[majority][accuracy]:.1%}"
    "#Flagged": "{flags:,}"
    "#Strict or lenient": "{leaning:,}"
    "#Unclear": "{verdicts[unclear]:,}"
    Notes: "{note}"
  candidates:
    Candidate: "{name}"
    Result: "{outcome}"
    "#Items": "{n_items:,}"
    "#Raters beaten": "{beaten:,} of {n_raters:,}"
    "#Winning rate": "{winning_rate:.2f}"
    "#Advantage probability": "{advantage_probability:.2f}"
    "#Matches the vote": "{agreement:.1%}"
    "#Positives found": "{sensitivity:.1%}"
    "#Right on gold": "{gold_accuracy:.1%}"
  gold:
    Labels from: "{name}"
    "#Right": "{n_right:,} of {n:,}"
    "#Accuracy": ["{accuracy:.1%}", "{accuracy_low:.1%}–{accuracy_high:.1%}"]
    "#Sensitivity": ["{sensitivity:.1%}", "{sensitivity_low:.1%}–{sensitivity_high:.1%}"]
    "#Specificity": ["{specificity:.1%}", "{specificity_low:.1%}–{specificity_high:.1%}"]
    "#Within one grade": ["{within_one:.1%}", "{within_one_low:.1%}–{within_one_high:.1%}"]
    "#Vote's mistakes mended": "{n_mended:,}"
    "#New mistakes": "{n_spoilt:,}"
  raters:
    Rater: "{rater}"
    Verdict: "{verdict}"
    "#Votes": "{n_votes:,}"
    "#Skill (95% interval)": "{skill:z.2f} ({skill_low:z.1f}, {skill_high:z.1f})"
  gold rates:
    "#Gold items": "{gold_n:,}"
    "#Right on gold": ["{gold_accuracy:.1%}", "{gold_accuracy_low:.1%}–{gold_accuracy_high:.1%}"]
  aggregators:
    Aggregator: "{method}"
    "#Positive items": "{prevalence:.1%}"
    "#Labels changed": "{labels_changed:,}"
    "#By over one grade": "{labels_moved_far:,}"
    Why it cannot run: "{error}"
