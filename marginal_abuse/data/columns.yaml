# The names by which columns and cells are recognised. Each is a regex for the whole name.

# Each role's usual names, in lower case and with no spaces or punctuation. A later line counts only
# if no column matches an earlier one.
roles:
  item:
    - item(id)?
    - id|task(id)?|(comment|post|tweet|text|message|case|doc|document|example|instance|sample|content|unit|sentence|review|record|question|rev|rewire)id
    - uid|uuid|unit|idx
  rater:
    - (rater|annotator|worker|labell?er|coder|judge|reviewer|moderator|contributor|performer)(id)?|completedby|(labell?ed|annotated|rated|reviewed)by
    - (rater|annotator|worker|labell?er|coder|judge|reviewer|moderator|contributor)(name|email)
    - user(id|name)?|(participant|respondent)(id)?
  label:
    - label
    - annotation|vote|rating|answer|response|judge?ment|class|decision|verdict|choice|labels
    - (is)?(toxic|abusive|hateful|offensive|sexist)|toxicity|abuse|hate(speech)?
  text:
    - text
    - (comment|post|tweet|message|full)text|testcase
    - tweet|post|message|content|body|sentence|document|utterance|posttokens|displayedtext
    - comment|tokens

# The columns that mark a tool's table, if they are all there. Here and below, case is ignored, and
# a space stands for any punctuation or none.
tools:
  mturk: [hit id, worker id, 'answer\..*']
  toloka: [assignment worker id]
  appen: [_unit id, _worker id]
  label_studio: [" id", annotator, annotation id]
  qualtrics: [response id, start date]

# The rows of a tool's table that are no votes: those whose `column` holds `cells` anywhere, in lower
# case. They are counted under `reason`, or else under the cell itself.
skipped:
  mturk:
    - {column: assignment status, cells: ^rejected$}
  toloka:
    - {column: assignment status, cells: ^(rejected|skipped|expired)$}
    - {column: "golden:.*", cells: ".", reason: control item}
  appen:
    - {column: _tainted, cells: ^(true|1)$, reason: tainted}
  qualtrics: # a status is written in words, or as its code
    - {column: status, cells: preview|test|spam|^(1|2|8|9|12|17)$, reason: preview or spam}

# What a check box's cell may hold, in lower case. These are plain words.
ticked: ["true", "1", "1.0", "1,0", "yes", "on", "x", "checked"]
unticked: ["", "false", "0", "0.0", "0,0", "no", "off", "unchecked", "na", "nan"]

# The whole name of a row of computed values, as in `Grand total` or `Mean (n=12)`.
summary row: >-
  (?ix) ^\W* ((grand|column|col|overall|item|vote)\s?)?
  ( (sub)?totals?|totale|totaal|sums?|summe|somme|suma|(ins)?gesamt|counts?|overall|n|Σ|%
  | means?|avg|averages?|mittelwert|durchschnitt|moyenne|promedio|median|mode|majority|consensus
  | sd|std|st(d|andard)?[\s._]*dev(iation)?|variance|agreement|percent(age)? )
  ( \s?\(.*\) | [\s_] (of\s|per\s|all\s)?
  (votes?|count|scores?|ratings?|labels?|items?|result|yes|positives?|flagged|toxic|abusive|rude) )?
  \W* $

# Such a column's name, as in `r_majority`, `labelMean`, `n_raters` or a bare `label`.
# A sentence is none.
summary heading: >-
  (?x) ^ (\S+\s+){0,2} (
  (?i: (\S*[^a-z\s])?
  ( maj|mode|median|consensus|final|gold|truth|agg(regated?)?|adjudicated|overall|mehrheit
  | sum|summe|somme|gesamt|mean|avg|mittelwert|moyenne|sd|std|stdev|var|agreement|percent|pct )
  (\s?(votes?|label|score))? ([^a-z\s]\S*)?
  | \S* (majority|total|average) \S* (\s(votes?|label|score))? )
  | \S*[a-z](Mean|Avg|Sum|Median|Final|Gold|SD)
  ) $
  | (?i: ^ (n|num)?[\W_]? (count|raters|annotators|votes) $ | ^ (label|class) $ )

# The part of a summary's name that says which statistic it is.
sum: (?i)total|totaal|sum|somme|gesamt|Σ|count|raters|annotators|votes
mean: (?i)mean|avg|average|mittelwert|durchschnitt|moyenne|promedio
median: (?i)median
majority: (?i)^(label|class)$|maj|mode|consensus|final|gold|truth|agg|adjudicated|overall|mehrheit
