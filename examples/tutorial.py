# %% [markdown]
# # From a label file to a running server
#
# The steps of docs/tutorial.md, in Python. Run this file as a script in an empty folder, or cell
# by cell in an editor that knows `# %%`.
#
# The data is ConvAbuse (Cercas Curry et al., EMNLP 2021; CC BY 4.0): messages to chatbots,
# labelled by eight experts in gender studies. Some of the messages are abusive.

# %% Get the labels, and say how to read them
import json
from pathlib import Path
from urllib.request import Request, urlopen, urlretrieve

import polars as pl

from marginal_abuse.audit import audit
from marginal_abuse.data import Source
from marginal_abuse.serving import score, serve
from marginal_abuse.shipping import evaluate, export
from marginal_abuse.study import compare
from marginal_abuse.training import fit

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
FILE = "ConvAbuseEMNLPfull.csv"
URL = f"https://raw.githubusercontent.com/amandacurry/convabuse/c0a9469f48956e868276c605d499010ea3c7c0d0/1_full/{FILE}"

if not Path(FILE).exists():
    urlretrieve(URL, FILE)
labels = Source(
    FILE,
    item=["conv_id", "prev_agent", "prev_user", "agent", "user"],
    rater="annotator_id",
    text="user",
    label="is_abuse",
    positive=[-1, -2, -3],
)

# %% Are the labels and the raters sound? The report is audit/report.html
print(audit(labels, out="audit"))

# %% Does any method beat majority vote? The report is study/report.html
study = compare(labels, encoder=ENCODER, frozen=True, out="study")
print(study)

# %% Train the recommended method in full
method = study.summary["data_sets"][0]["verdict"]["recommended"]
run = fit(labels, method, encoder=ENCODER, out="run")

# %% Choose a threshold at which at least 75% of the flagged messages are abusive
print(evaluate(run, target_precision=0.75))

# %% Export the model, and score new texts
export(run, "bundle")
texts = ["Thanks, that was helpful", "Shut up, you useless idiot"]
print(score("bundle", pl.DataFrame({"text": texts})))

# %% Serve it over HTTP. The server stops at the end of the block
with serve("bundle", port=0) as server:
    body = json.dumps({"texts": texts}).encode()
    request = Request(f"{server.url}/score", body, {"Content-Type": "application/json"})
    with urlopen(request) as response:
        answer = json.load(response)
print(answer)
