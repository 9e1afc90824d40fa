"""The default encoder follows the texts' languages. The hub is its cache folder, read offline."""

import json
import random
import shutil
from functools import cache
from itertools import product

import polars as pl
import pytest
from lightning import Trainer
from py3langid.langid import LanguageIdentifier

from marginal_abuse.data import load_questions, simulate
from marginal_abuse.encoding.languages import choose_encoder, language_shares, shortlist
from marginal_abuse.models import Baseline
from marginal_abuse.serving.checkpoints import read_as_shipped
from marginal_abuse.training import RaterDataModule
from marginal_abuse.training.config import RunConfig

MINI = "sentence-transformers/all-MiniLM-L6-v2"
MULTI_MINI = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
ROBERTA, XLM = "FacebookAI/roberta-base", "FacebookAI/xlm-roberta-base"
COMMIT = "1" * 40
SHORT = {  # written for this test by a model
    "en": "you are an idiot|good morning everyone|shut up|ok|lol|I do not like this|thanks a lot",
    "pt": "vai se ferrar|que lixo de pessoa|bom dia gente|vc é muito burro kkkk|cala a boca",
    "es": "eres un idiota|buenos días|cállate ya|no me gusta nada|qué asco de gente",
    "ru": "ты дурак|привет всем|иди отсюда|спасибо|какой ужас|мне это не нравится",
    "ar": "أنت غبي|صباح الخير|شكرا|اخرج من هنا|لا أحب هذا",
    "zh": "你是笨蛋|谢谢|@user滚出去",
    "ja": "バカじゃないの|ありがとう",
    "Hindi in Latin letters": "tu pagal hai kya|bhai kya kar raha hai|chup kar yaar|aap kaise ho",
}
TEXTS = {language: texts.split("|") for language, texts in SHORT.items()}
NO_LANGUAGE = ["😂😂😂", "https://t.co/abc123", "12345", "!!!", "@user <url>", "", None, "\ud83d"]


@pytest.fixture(scope="module", autouse=True)
def _one_detector():
    """Loading it takes most of a second."""
    with pytest.MonkeyPatch.context() as patch:
        load = cache(LanguageIdentifier.from_model_file)
        patch.setattr(LanguageIdentifier, "from_model_file", load)
        yield


def test_short_texts_get_encoders_that_read_them():
    english, many = [MINI, "unitary/toxic-bert"], [MULTI_MINI]
    assert shortlist(TEXTS["en"] + NO_LANGUAGE, gpu=False) == english
    assert shortlist(TEXTS["Hindi in Latin letters"], gpu=False) == many
    assert shortlist(TEXTS["en"] + TEXTS["pt"], gpu=True) == [
        *many,
        "FacebookAI/xlm-roberta-large",
        *english,
        "FacebookAI/roberta-large",
    ]
    assert language_shares(NO_LANGUAGE) == {}
    assert choose_encoder("auto-base", NO_LANGUAGE) == ROBERTA
    assert choose_encoder(MINI, TEXTS["ru"]) == MINI


def test_shares_name_each_language_and_ignore_the_order():
    texts = [f"{text} {n}" for own in TEXTS.values() for text in own for n in range(60)]
    shares = language_shares(texts)
    assert set(list(shares)[:7]) == {"en", "pt", "es", "ru", "ar", "zh", "ja"}
    assert sum(shares.values()) == pytest.approx(1)
    random.Random(0).shuffle(texts)
    assert language_shares(texts) == shares


@pytest.mark.parametrize(("name", "expected"), [("convabuse", MINI), ("germs", MULTI_MINI)])
def test_public_data(real_data, name, expected):
    assert choose_encoder("auto-small", load_questions(name).items["text"]) == expected


def test_simulated_data_is_english():
    assert language_shares(simulate(n_items=100).annotations.items["text"]) == {"en": 1}


@pytest.fixture
def labels(encoder_folder, tmp_path, monkeypatch):
    """Portuguese labels, and a hub that has only tiny stand-ins for the multilingual encoders."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    for name in (MULTI_MINI, XLM):
        repository = tmp_path / "hub" / f"models--{name.replace('/', '--')}"
        shutil.copytree(encoder_folder("bert"), repository / "snapshots" / COMMIT)
        (repository / "refs").mkdir()
        (repository / "refs/main").write_text(COMMIT)
    texts = [", ".join(parts) for parts in product(TEXTS["pt"], repeat=3)]
    votes = [
        {"item": item, "text": text, "rater": rater, "label": int("lixo" in text)}
        for (item, text), rater in product(enumerate(texts), "abc")
    ]
    pl.DataFrame(votes).write_csv(path := tmp_path / "labels.csv")
    monkeypatch.chdir(tmp_path)
    return path


def test_fit_and_distil_record_the_encoders_that_they_chose(cli, labels, tmp_path, monkeypatch):
    fit = "fit", labels, "--method=with_text", "--out=run", "--model.max_length=16"
    result = cli(*fit, "--trainer.max_steps=1")
    assert f"'pt', and 0% are in English, so auto-base is {XLM}." in result.err
    config = RunConfig.of("run/config.yaml")
    stored = read_as_shipped(tmp_path / "run/best.ckpt")
    assert config["model.encoder"] == stored["hyper_parameters"]["encoder"] == f"{XLM}@{COMMIT}"
    assert config["data.aggregator.encoder"] == f"{MULTI_MINI}@{COMMIT}"

    assert cli("distil", "run", "--out=student", "--trainer.max_steps=1").status == 0
    assert RunConfig.of("student/config.yaml")["model.encoder"] == f"{MULTI_MINI}@{COMMIT}"

    # As for a run from a release that chose otherwise.
    monkeypatch.setattr("marginal_abuse.encoding.languages.language_shares", lambda _: {"en": 1})
    assert cli(*fit, "--trainer.max_steps=2", "--resume").status == 0
    assert cli("fit", labels, "--warm_start=run", "--out=next", "--trainer.max_steps=1").status == 0
    for run in ("run", "next"):
        assert RunConfig.of(f"{run}/config.yaml")["model.encoder"] == f"{XLM}@{COMMIT}"


def test_a_users_own_trainer_gets_the_same_encoder(labels):
    model = Baseline()
    trainer = Trainer(fast_dev_run=True, logger=False, accelerator="cpu")
    trainer.fit(model, RaterDataModule.from_frame(pl.read_csv(labels)))
    assert model.hparams["encoder"] == XLM


def test_the_quick_models_read_other_languages(cli, labels, tmp_path):
    for command in (
        ("suggest", labels, "--n=5"),
        ("aggregate", labels, "--method=with_text"),
        ("budget", labels, "--draws=2", "--out=budget"),
    ):
        result = cli(*command)
        assert (result.status, result.err.count(f"so auto-small is {MULTI_MINI}")) == (0, 1)
    assert MULTI_MINI in json.loads((tmp_path / "budget/budget.json").read_text()).values()
