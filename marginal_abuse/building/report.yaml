# What `monitor` says. A finding is its level, its headline and its detail.

# What to do, which opens the page.
nothing:
  - good
  - Nothing to do
  - The answers show that the model still holds. Check again with your next traffic.
retrain:
  - problem
  - Retrain the model
  - >-
    It falls short on this traffic. Put the answers in one folder with your earlier labels, and run
    `build` on that folder. If only precision is short and abuse is rarer than in your labels, give
    `build` its share as --prevalence.
label:
  - note
  - Label more
  - >-
    The answers do not yet show whether the model holds. Run `monitor --n {more} --out {folder}` for
    further texts, and then give their answers as --labels.
unanswered:
  - note
  - Label more
  - >-
    The answers do not yet show whether the model holds. Have the sample's unanswered texts labelled
    first. `monitor --out {folder}` lists them in to_label.csv, and a larger --n adds others.
exhausted:
  - note
  - "Label more: this traffic is too little to tell"
  - Its sample cannot grow, and holds too few abusive or flagged texts. Run `monitor` on more traffic.
recent:
  - note
  - "Label more: the traffic changed near its end"
  - >-
    The model holds over the whole file, but few of the answers are from after the change. Run
    `monitor` on the traffic from {day} on, and label its sample.
unlabelled:
  - note
  - Label the sample
  - &how >-
    Only labels can show what the model misses. Have the {n:,} texts in {folder}/to_label.csv
    labelled, and then run `monitor --labels ANSWERS --out {folder}`, with any --positive that
    the model was built with.
changed:
  - problem
  - "Label the sample: the traffic has changed"
  - *how

# The reasons.
short:
  - problem
  - "{action} falls short in {figure}"
  - It is {live}, against {goal}.
in doubt:
  - note
  - "{action} may fall short in {figure}"
  - It is {live}, against {goal}.
goals:
  target: a target of {goal:.0%}
  shipped: "{shipped:.0%} when it was shipped"
  least: "{goal:.0%}, the least that is of use"
false flags:
  - problem
  - "{action} takes too many harmless texts"
  - "It applies to at least {least:.1%} of them. When it was shipped: {shipped}."
unchecked:
  - good
  - Some actions are not checked
  - There are no answers for {names}.
no threshold:
  - problem
  - The model has no threshold
  - It flags nothing. `evaluate` says why.
earlier answers:
  - good
  - This rests on the answers for {name}
  - Label to_label.csv for this traffic's own figures.
prevalence:
  - good
  - "{share.text} of the traffic {what}"
  - "The 95% interval is {share.interval}."
gaps:
  - note
  - "{missing:,} of the {n:,} texts have no answer"
  - They may have been skipped for what they say, so the intervals allow for any answer to them.
single votes:
  - note
  - Most answers are one rater's
  - >-
    If the model learnt from a majority of several, a lone rater's slips make it look worse than it
    is.
ties:
  - note
  - The raters are tied on {share:.0%} of the texts
  - A tie counts as abuse, as it does in training. A further vote on those would settle them.
reference:
  - good
  - This traffic is now the reference
  - Later traffic in the same --out is compared with it, until the model changes.
steady:
  - good
  - The traffic has not changed by enough to matter
  - The reference is the first {n:,} texts of {name}.
alarm:
  - problem
  - The {aspect} have changed
  - "{now:.1%} of the texts {having} {when}, against {before:.1%} in the reference."

marks:
  actions: get the action {!r}
  flags: are flagged
  scores: have a probability of {} or more
  lengths: have {} characters or more
  languages: are in the language {!r} (if in a clear one)
panels: [Flagged and abusive texts, "Texts that …"]
