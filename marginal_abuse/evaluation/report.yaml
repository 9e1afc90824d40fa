# The fixed words and table layouts of report.py. Names in braces are filled in there.

# A decision's verdict, by the cause that verdict.py gives. Its precision and recall follow. The
# fields other than `target` and `least_recall` are those of `evidence`.
headlines:
  near chance: "Not fit to ship: {where}, it is at best barely better than chance."
  ruled out: "Not fit to ship for {target}: it clearly falls short at every threshold that catches
    {least_recall} of the positives or more."
  too few positives: "Not shown fit to ship: too few positives to support {target}."
  clearly short: "Not fit to ship for {target}: it clearly falls short."
  catches too few: "Not fit to ship for {target}: it catches under {least_recall} of the positives."
  short on new items: "Not fit to ship for {target}: it clearly falls short on the new test items."
  maybe chance: "Not shown fit to ship: {where}, it is not clearly better than chance."
  no target: "{no_target}, so there is no verdict on shipping."
  no action: "No action covers this decision, so it has no verdict on shipping."
  no threshold: "Not shown fit to ship for {target}: {no_threshold}."
  unmeasured: "Not shown fit to ship: {items} cannot measure {target}."
  maybe short: "Not shown fit to ship for {target}: {falls_short}, perhaps by chance."
  may catch too few: "Not shown fit to ship for {target}: it may catch under {least_recall} of the
    positives."
  catches too few new items: "Not shown fit to ship for {target}: it catches too few of the new test
    items."
  experts disagree: "Not shown fit to ship for {target}: the raters' vote supports it, but the
    experts' labels do not."
  flags most: "Not fit to ship for {target}: flagging every item would meet so low a target, and the
    threshold flags most negatives."
  flags all: "Not shown fit to ship for {target}: the threshold flags every item."
  met: "Fit to ship for {target}."

out of fold: "No items were kept for testing, so validation and test are the same items. Each was
  scored by a model that did not learn from it. A target allows for that, but the other figures may
  be a little off for the model that ships."

# The words that depend on what measures the model: a test split, out-of-fold scores, or new labels
# on which it is tested as it ships.
evidence:
  test:
    opening: On test
    where: on test
    items: the test split
    whose: the test split's
    among: in the test split
    likewise: as in the test split
    falls_short: validation supports it, but test falls short
    no_threshold: &no_threshold no threshold is shown to reach it, but it is not ruled out
    no_target: &no_target No target was given
    by_vote: &by_vote The raters' vote set the threshold. The experts' labels can set it
  cross-validation:
    opening: In cross-validation
    where: in cross-validation
    items: cross-validation
    whose: the cross-validated items'
    among: among those cross-validated
    likewise: as the cross-validated items are
    falls_short: cross-validation falls short
    no_threshold: *no_threshold
    no_target: *no_target
    by_vote: *by_vote
  retest:
    opening: On the new labels
    where: on the new labels
    items: the new labels
    whose: the new labels'
    among: among those tested
    likewise: as the new labels are
    falls_short: the new labels fall short
    no_threshold: the model ships with no threshold for it
    no_target: The model records no target for these labels
    by_vote: The raters' vote gives these figures. The experts' labels give them

like chance: It flags {:.0%} of the labelled items, and its precision on them is not clearly above the {:.0%}
  that random flags would have.

# A build is evaluated in float32, and then again in int8 if its bundle uses that.
int8:
  terminal: That is for the bundle, which uses int8. The tables are for float32, and may differ a little.
  page: This page measures the model in float32. If its bundle uses int8, that has thresholds of its own.
    The build's own page always has the verdict on what is served.

disguise faults:
  kept_rate: "Disguised abuse gets through. Of the rightly flagged items, these shares stay flagged: {}."
  wrong_rate: "Disguises get harmless items flagged, in these shares: {}."

disguise note: "Random test items were disguised, and scored again. Only those that a disguise changes
  are counted. An item is flagged if any decision that has an action flags it or, if none of them has a
  threshold, at a calibrated score of 0.5."

# Where a headline's precision and recall were measured, by its cause, if not on the whole test.
measured on:
  short on new items: &new On those
  catches too few new items: *new
  experts disagree: By those

# The decisions that have each `outcome`, in the grounds of an overall verdict.
outcomes:
  fit: "Fit to ship: {names}."
  not fit: "Not fit to ship: {names}."
  unproven: "Not shown fit to ship: {names}."
  too few positives: "Too few positives to support the target: {names}."
  too few to judge: "Too few to judge, with under {least} positive or negative test items: {names}."

# How a threshold was chosen or, by `Choice.obstacle`, why there is none. Too few positives take a
# longer explanation.
reasons:
  met: It is the best threshold at which validation shows {}.
  best: No target was given, so this threshold has {target} on validation.
  shipped: That is as the model ships, and nothing was chosen on these labels.
  no action: No action covers this decision, so it flags nothing.
  no items: No validation item has a vote on this.
  no negatives: The validation split has no negative item to tell positives from.
  no positives: The validation split has no positive item.
  mistakes: The highest scores on validation hold too few positives, or too many negatives, to show {}.
  unscored: "Only {scored:.0%} of the positives on validation have a score, too few to show {}."

# How a comparison's headline starts, by its status.
compared:
  better: Better than
  worse: Worse than
  unclear: Not clearly different from

# Which items each scorer flags in a comparison.
flagging:
  half: This model has no threshold, so in this comparison it flags calibrated scores of 0.5 or more.
  own: The other scorer flags at its own threshold.
  as many: "{name} brings no threshold, so it flags as many items as this model does, or as near as ties allow."

# The decisions that came out alike in a comparison.
compared decisions:
  better: Better than {rival} on {names}.
  worse: Worse than {rival} on {names}.
  unscored: "{rival} has no scores for {names}."
  untested: No test item that both can be judged on has a vote on {names}.

# How groups of raters differ: in their votes on each kind of question, or in their agreement with a
# model. `alike` and `unlike` are headlines. `above` and `below` give one group's clear gap.
rater groups:
  binary:
    alike: &alike By {}, raters do not clearly differ
    unlike: &unlike By {}, raters vote differently
    above: "The group {group} votes positive {size:.1f} points more often than the others on the
      same items ({level} interval: {low:.1f} to {high:.1f})."
    below: "The group {group} votes positive {size:.1f} points less often than the others on the
      same items ({level} interval: {low:.1f} to {high:.1f})."
  classes:
    alike: *alike
    unlike: *unlike
    above: "The group {group} answers {answer} {size:.1f} points more often than the others on the
      same items ({level} interval: {low:.1f} to {high:.1f})."
    below: "The group {group} answers {answer} {size:.1f} points less often than the others on the
      same items ({level} interval: {low:.1f} to {high:.1f})."
  grades:
    alike: *alike
    unlike: *unlike
    above: "The group {group} grades {size:.2f} steps higher than the others on the same items
      ({level} interval: {low:.2f} to {high:.2f})."
    below: "The group {group} grades {size:.2f} steps lower than the others on the same items
      ({level} interval: {low:.2f} to {high:.2f})."
  agreement:
    alike: By {}, the model takes no clear side
    unlike: By {}, the model follows some raters more closely
    above: "The model agrees with the group {group} {size:.1f} points more often than with the
      others on the same items ({level} interval: {low:.1f} to {high:.1f})."
    below: "The model agrees with the group {group} {size:.1f} points less often than with the
      others on the same items ({level} interval: {low:.1f} to {high:.1f})."

# What the tables of groups, slices and raters call each figure.
titles:
  n_items: Items
  n_positive: Positive
  n_votes: Votes
  n_flagged: Flagged
  false_positives: Wrongly flagged
  pr_auc: PR AUC
  roc_auc: ROC AUC
  overall_auc: Overall AUC
  subgroup_auc: Subgroup AUC
  bpsn_auc: BPSN AUC
  bnsp_auc: BNSP AUC
  mean_score: Mean score
  precision: Precision
  recall: Recall
  f1: F1
  accuracy: Accuracy
  false_positive_rate: False-positive rate
  rest_false_positive_rate: The same for all other items
  positive_rate: Positive votes
  head_accuracy: Predicting this rater
  others_accuracy: Other raters' accuracy
  kept_rate: Stay flagged
  n_harmless: Harmless
  wrong_rate: Become flagged

# The columns of a table of groups of raters. Only an evaluation has the last four.
rater group titles:
  n_raters: Raters
  n_votes: Votes
  positive_rate: Positive votes
  mean_grade: Mean grade (lowest is 0)
  agreement: Model agrees
  recall: Their yeses flagged
  false_positive_rate: Their noes flagged
  model_mean_grade: Model's mean grade

# The columns of the table of decisions that each show one key, as in `tables` below.
decision columns:
  "#PR AUC": test.pr_auc
  "#PR AUC by the experts": gold.experts.pr_auc
  "#Gain over theirs": against.pr_auc
  "#ROC AUC": test.roc_auc
  "#Threshold": threshold.value
  "#Precision": threshold.test.precision
  "#Precision at {}": threshold.test.at_prevalence.precision
  "#Recall": threshold.test.recall
  "#False-positive rate": threshold.test.false_positive_rate

# What the figures of several actions promise, where one takes texts away from another.
action note: "A text gets the first action that applies. Each target and figure is for all the texts
  that reach that action's threshold, including those that an earlier action takes. So a recall is
  caught by that action and the earlier ones together, and the texts that are left for a later action
  can be right less often than its precision says."

# The columns that a terminal has no room for.
page only:
  - PR AUC by the experts
  - ROC AUC
  - False-positive rate
  - Their yeses flagged
  - Their noes flagged
  - Model's mean grade

# The colour of a status, an `outcome` or a comparison.
tones:
  fit: good
  unfit: bad
  not fit: bad
  unproven: warn
  too few positives: warn
  better: good
  worse: bad

# Tables with a row for each figure. Each cell names the key that it shows, with a dot between the
# levels, as in evaluation.json. Rows and columns in which no key has a value are left out.
tables:
  figures: # of a whole evaluation
    title: "{title}"
    header: [Figure, "#Validation", "#Test, with {level} confidence"]
    rows:
      Items: [validation.n_items, test.n_items]
      Positive: [validation.n_positive, test.n_positive]
      PR AUC: [validation.pr_auc, test.pr_auc]
      ROC AUC: [validation.roc_auc, test.roc_auc]
      Cross-entropy: [validation.cross_entropy, test.cross_entropy]
      Precision at the threshold: [threshold.validation.precision, threshold.test.precision]
      Recall at the threshold: [threshold.validation.recall, threshold.test.recall]
      F1 at the threshold: [threshold.validation.f1, threshold.test.f1]
      False-positive rate at the threshold:
        [threshold.validation.false_positive_rate, threshold.test.false_positive_rate]
      Calibration error: ["", calibration.calibrated.ece]
  distribution: # of a question with classes or grades
    title: The {task.kind} {classes}
    header: [Figure, "#Validation", "#Test", "#Test, by the experts"]
    rows:
      Cross-entropy: [validation.cross_entropy, test.cross_entropy, gold.experts.cross_entropy]
      Jensen-Shannon: [validation.js_distance, test.js_distance, gold.experts.js_distance]
      Wasserstein: [validation.wasserstein, test.wasserstein, gold.experts.wasserstein]
      Accuracy: [validation.accuracy, test.accuracy, gold.experts.accuracy]
      Macro F1: [validation.macro_f1, test.macro_f1, gold.experts.macro_f1]
  experts: # of a decision's `gold`
    title: "On the {n_items:,} test items that have experts' labels (left out: {n_left_out:,})"
    header: [Figure, "#Model, by the experts", "#Model, by the vote", "#The vote, by the experts"]
    rows:
      PR AUC: [experts.pr_auc, vote.pr_auc, ""]
      ROC AUC: [experts.roc_auc, vote.roc_auc, ""]
      Cross-entropy: [experts.cross_entropy, vote.cross_entropy, ""]
      Precision: [experts.decisions.precision, vote.decisions.precision, raters.precision]
      Recall: [experts.decisions.recall, vote.decisions.recall, raters.recall]
      Accuracy: [experts.decisions.accuracy, vote.decisions.accuracy, raters.accuracy]
  comparison: # of an `against`
    title: On the same {n_items:,} test items
    header: [Figure, "#This model", "#{name}", "#Difference"]
    rows:
      PR AUC: [pr_auc.ours, pr_auc.theirs, pr_auc]
      ROC AUC: [roc_auc.ours, roc_auc.theirs, roc_auc]
      Cross-entropy: [cross_entropy.ours, cross_entropy.theirs, cross_entropy]
      PR AUC, by the experts: [gold.pr_auc.ours, gold.pr_auc.theirs, gold.pr_auc]
      ROC AUC, by the experts: [gold.roc_auc.ours, gold.roc_auc.theirs, gold.roc_auc]
      Cross-entropy, by the experts:
        [gold.cross_entropy.ours, gold.cross_entropy.theirs, gold.cross_entropy]
      Precision at the threshold: [decisions.ours.precision, decisions.theirs.precision, ""]
      Recall at the threshold: [decisions.ours.recall, decisions.theirs.recall, ""]
