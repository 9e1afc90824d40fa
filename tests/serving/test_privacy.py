import json

import numpy as np
import polars as pl

from marginal_abuse.data import simulate


def test_no_background_enters_a_bundle(cli, fit, tmp_path):
    """With one vote an item, a rater's background is constant for each item too."""
    votes = simulate(n_items=400, n_raters=12, prevalence=0.4).annotations
    raters = np.arange(votes.n_items) % 12
    faiths = np.array(["quakerish", "druidic"])
    votes.items.select("item", "text").with_columns(
        rater=raters, label=votes.majority(), creed=faiths[raters % 2]
    ).write_csv(labels := tmp_path / "labels.csv")
    people = pl.DataFrame({"rater": range(12), "birthplace": ["atlantis"] * 6 + ["lilliput"] * 6})
    people.write_csv(tmp_path / "people.csv")
    options = f"--data.source.path={labels}", f"--data.source.backgrounds={tmp_path}/people.csv"
    run = fit(tmp_path / "run", *options, method="shared_rater")

    assert cli("evaluate", run).status == 0
    assert json.loads((run / "evaluation/evaluation.json").read_text())["slices"].keys() <= {
        "long_text"
    }
    assert cli("evaluate", run, "--rater_groups=creed,birthplace", "--groups=creed").status == 0
    secrets = [*faiths, "creed", "birthplace", "atlantis", "lilliput"]
    evaluation = (run / "evaluation/evaluation.json").read_text()
    assert all(secret in evaluation for secret in secrets)

    (tmp_path / "people.csv").unlink()  # nothing else needs it
    assert cli("export", run, "--out", tmp_path / "bundle").status == 0
    files = [path for path in (tmp_path / "bundle").rglob("*") if path.is_file()]
    assert len(files) > 3
    for path in (*files, run / "best.ckpt"):
        content = path.read_bytes()
        assert not [secret for secret in secrets if secret.encode() in content], path


def test_a_background_that_an_items_raters_share_stays_out_too(cli, fit, tmp_path):
    votes = simulate(n_items=300, n_raters=12, prevalence=0.4).annotations
    site = np.arange(votes.n_items) % 2
    items = votes.items.select("item", "text").with_columns(
        label=votes.majority(), site=np.array(["atlantis", "lilliput"])[site]
    )
    pairs = [items.with_columns(rater=2 * site + seat) for seat in (0, 1)]
    pl.concat(pairs).write_csv(labels := tmp_path / "labels.csv")
    run = fit(tmp_path / "run", f"--data.source.path={labels}")
    for options, shown in (([], True), (["--rater_groups=site"], False)):
        assert cli("evaluate", run, "--groups=site", *options).status == 0
        assert cli("export", run, "--out", tmp_path / "bundle", "--overwrite").status == 0
        assert ("atlantis" in (tmp_path / "bundle/README.md").read_text()) == shown
