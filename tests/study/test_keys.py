"""Which changes make a study train a run again."""

import shutil

import polars as pl

from marginal_abuse.files import read_json, write_text


def to_train(lab, *args):
    return int(lab.compare("--seeds", 1, "--dry-run", *args).out.partition(" runs to train")[0])


def test_only_what_can_change_a_result_trains_a_run_again(lab):
    lab.compare("--seeds", 1)
    assert to_train(lab, "--trainer.enable_progress_bar=false", "--data.batch_size=32") == 0
    for change in ("--encoder=other", "--split_seed=1", "--seeds=[2]", "--data.batch_size=8"):
        assert to_train(lab, change) == 2


def test_a_local_encoder_counts_by_its_content(lab):
    (first := lab.folder / "first").mkdir()
    (first / "config.json").write_text("{}")
    (first / "model.safetensors").write_text("weights")
    lab.compare("--seeds", 1, "--encoder", first)
    copy = shutil.copytree(first, lab.folder / "copy")
    assert to_train(lab, "--encoder", copy) == 0
    (copy / "model.safetensors").write_text("tuned again")
    assert to_train(lab, "--encoder", copy) == 2


def test_a_study_keeps_the_commit_that_it_began_with(lab, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(lab.folder))
    repository = lab.folder / "models--team--tiny"
    for seeds, commit in enumerate(["1" * 40, "2" * 40], 1):  # the hub's `main` moves on
        write_text(repository / "snapshots" / commit / "config.json", "{}")
        write_text(repository / "refs/main", commit)
        assert lab.compare("--seeds", seeds, "--encoder", "team/tiny").status == 0
    used = [read_json(path)["model"]["encoder"] for path in lab.out.glob("runs/*/settings.json")]
    assert used == [f"team/tiny@{'1' * 40}"] * 4
    assert len(lab.trained()) == 4


def test_the_default_encoder_counts_as_the_one_that_it_stands_for(lab):
    lab.compare("--seeds", 1, "--encoder", "sentence-transformers/all-MiniLM-L6-v2")
    assert to_train(lab, "--encoder=auto-small") == 0
    german = lab.votes.with_columns(text="Das ist wirklich nicht sehr nett " + pl.col("item"))
    german.write_csv(lab.labels)
    result = lab.compare("--seeds", 1, "--encoder=auto-small")
    assert result.err.count("language seems to be 'de'") == 1
    used = read_json(lab.out / "runs" / lab.trained()[-1]["key"] / "settings.json")["model"]
    assert used["encoder"].startswith("sentence-transformers/paraphrase-multilingual-MiniLM")
