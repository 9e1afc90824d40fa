# Each command's function, its line in `--help`, and how many arguments it takes with no flag
# (one, unless given).
demo:
  function: cli.demo:demo
  summary: "Try it out: build a model on simulated data"
  positional: 0
build:
  function: building:build
  summary: Build the best model that your labels allow, ready to serve
monitor:
  function: building:monitor
  summary: Find out whether a model still works on your traffic, and how much abuse there is
  positional: 2
audit:
  function: audit:audit
  summary: Report on the quality of a label file and its raters
aggregate:
  function: aggregation:aggregate_votes
  summary: Turn votes into one label for each item
suggest:
  function: labelling:suggest
  summary: List the texts to label next, and those to label again
budget:
  function: labelling:budget
  summary: Find out whether to pay for more items or for more votes on each
compare:
  function: study:compare
  summary: Find out which method is best on your data
fit:
  function: training:fit
  summary: Train a model
validate:
  function: training:validate
  summary: Measure a trained model on the validation items
  positional: 2
test:
  function: training:test
  summary: Measure a trained model on the test items
  positional: 2
predict:
  function: training:predict
  summary: Score texts with a trained model, before it is exported
  positional: 2
evaluate:
  function: shipping:evaluate
  summary: Choose the threshold for flagging, and report whether a model is fit to use
  positional: 2
distil:
  function: shipping:distil
  summary: Teach a small or standard classifier to give a run's scores
export:
  function: shipping:export
  summary: Write a trained model as a bundle, the folder that you deploy
score:
  function: serving:score
  summary: Score a file of texts with a bundle or a run
  positional: 2
serve:
  function: serving:serve
  summary: Score texts over HTTP, also as OpenAI's and Perspective's APIs do
