"""Which changes make a study train a run again."""

import shutil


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
