"""Hub encoders are pinned to a commit. The hub is its cache folder here, read offline."""

import shutil

import pytest
import yaml
from safetensors.torch import load_file, save_file

from marginal_abuse.data import simulate
from marginal_abuse.encoding.features import TextFeatures
from marginal_abuse.errors import UserError
from marginal_abuse.labelling import WithText
from marginal_abuse.serving import Scorer
from marginal_abuse.shipping import export
from marginal_abuse.training import fit

FIRST, SECOND = "1" * 40, "2" * 40
NAME = "team/tiny"
VOTES = "simulated:n_items=200,prevalence=0.4"


@pytest.fixture
def move(encoder_folder, tmp_path, monkeypatch):
    """Two commits of `NAME`, with `main` and `v1` at the first. `move()` moves both on."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    repository = tmp_path / "hub/models--team--tiny"
    first = shutil.copytree(encoder_folder("bert"), repository / "snapshots" / FIRST)
    weights = shutil.copytree(first, first.with_name(SECOND)) / "model.safetensors"
    save_file({key: 2 * value for key, value in load_file(weights).items()}, weights)
    (repository / "refs").mkdir()

    def point(commit=SECOND):
        for ref in ("main", "v1"):
            (repository / "refs" / ref).write_text(commit)

    point(FIRST)
    return point


def train(out, encoder, steps=1, **options):
    settings = {"trainer.max_steps": steps, "trainer.logger": False, "model.max_length": 16}
    run = fit(VOTES, "majority_soft", out=out, encoder=encoder, settings=settings, **options)
    return yaml.safe_load(run.config.read_text())["model"]["init_args"]["encoder"]


def test_a_revision_chooses_the_weights_and_their_cached_features(move, tmp_path):
    def features(name):
        return TextFeatures.load(name).cached([("some text",)]).tolist()

    before = features(NAME)
    move()
    folder = (tmp_path / "bert").rename(tmp_path / "mine@home")
    assert before == features(f"{NAME}@{FIRST}") == features(str(folder))
    assert before != features(NAME) == features(f"{NAME}@v1")
    with pytest.raises(UserError, match="Cannot load the encoder 'team/tiny@v2'"):
        features(f"{NAME}@v2")


def test_a_run_keeps_the_commit_that_it_began_with(move, tmp_path):
    name = f"{NAME}@v1"
    assert train(run := tmp_path / "run", name) == f"{name}@{FIRST}"
    move()
    assert train(run, name, 2, resume=True) == f"{name}@{FIRST}"


def test_a_bundle_names_the_commit_and_needs_no_hub(move, tmp_path):
    run = tmp_path / "run"
    assert train(run, NAME) == f"{NAME}@{FIRST}"
    shutil.rmtree(tmp_path / "hub")
    bundle = export(run, tmp_path / "bundle").path
    _, metadata, card = (bundle / "README.md").read_text().split("---\n", 2)
    assert yaml.safe_load(metadata).items() >= {("base_model", NAME)}
    assert "pipeline_tag: text-classification" in metadata
    assert FIRST in card
    assert len(Scorer.load(bundle).probabilities(["text"])) == 1
    train(tmp_path / "again", NAME, warm_start=run)  # the name alone is no other encoder


def test_a_run_with_no_commit_resumes(move, tmp_path, monkeypatch):
    with monkeypatch.context() as as_before:
        as_before.setattr("marginal_abuse.training.config.pinned", str)
        assert train(run := tmp_path / "run", NAME) == NAME
    assert train(run, NAME, 2, resume=True) == NAME


def test_a_label_model_reads_new_texts_with_the_commit_that_it_learnt_on(move):
    model = WithText(NAME).fit(simulate(n_items=150).annotations)
    new = simulate(n_items=20, seed=1).annotations
    before = model.guesses(new)
    move()
    assert (model.guesses(new) == before).all()


def test_the_hubs_advice_on_a_gated_model_is_kept(monkeypatch):
    def gated(*args, **options):  # in transformers' words
        raise OSError("You are trying to access a gated repo.\nMake sure to have access to it.")

    monkeypatch.setattr("transformers.AutoConfig.from_pretrained", gated)
    with pytest.raises(UserError, match="Make sure to have access"):
        TextFeatures.load(NAME)
