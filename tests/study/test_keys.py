import shutil

from marginal_abuse.study.backend import Resolved
from marginal_abuse.study.keys import run_key


def key(encoder="name", fingerprint="f", seed=1, trial=False, **trainer):
    settings = {"model": {"class_path": "M", "init_args": {"encoder": encoder}}, "trainer": trainer}
    return run_key(Resolved(settings), fingerprint, seed, trial)


def test_only_what_can_change_a_result_changes_the_key():
    assert key(default_root_dir="x", logger={"class_path": "L"}, enable_progress_bar=True) == key()
    others = [key("other"), key(fingerprint="g"), key(seed=2), key(trial=True), key(precision=16)]
    assert len({key(), *others}) == 6


def test_a_local_encoder_counts_by_its_content(tmp_path):
    (first := tmp_path / "first").mkdir()
    (first / "config.json").write_text("{}")
    (first / "model.safetensors").write_text("weights")
    copy = shutil.copytree(first, tmp_path / "copy")
    assert key(str(first)) == key(str(copy))
    (copy / "model.safetensors").write_text("tuned again")
    assert key(str(first)) != key(str(copy))
