"""Encoders of awkward kinds, with tiny random weights, from `fit` to a bundle's scores."""

import json

import numpy as np
import pytest
import sentencepiece
import transformers
from transformers import AutoConfig, AutoModel, AutoTokenizer

from marginal_abuse.data import simulate
from marginal_abuse.encoding.encoder import load_pretrained
from marginal_abuse.serving import Scorer

SIZES = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 2}
TEXT = SIZES | {"vocab_size": 57, "num_key_value_heads": 1, "head_dim": 8, "pad_token_id": 0}


def deberta_v3(make):
    """Published with a SentencePiece model and no tokenizer.json."""
    relative = {"relative_attention": True, "position_buckets": 8, "pos_att_type": ["p2c", "c2p"]}
    folder = make("deberta-v2", vocab_size=90, position_biased_input=False, **relative)
    (folder / "tokenizer.json").unlink()
    (folder / "tokenizer_config.json").write_text(json.dumps({"vocab_type": "spm"}))
    roles = {"pad": "[PAD]", "bos": "[CLS]", "eos": "[SEP]", "unk": "[UNK]"}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(simulate(n_items=200).annotations.items["text"]),
        model_prefix=folder / "spm",
        vocab_size=80,
        minloglevel=2,
        **{f"{role}_id": number for number, role in enumerate(roles)},
        **{f"{role}_piece": piece for role, piece in roles.items()},
    )
    return folder


def gemma_3(make):
    """Its tokenizer has one token more than its embeddings."""
    folder = replaced(make, "gemma3_text", **TEXT)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(["<image_soft_token>"])
    tokenizer.save_pretrained(folder)
    return folder


def replaced(make, model_type, build=AutoModel.from_config, **settings):
    folder = make("bert")
    build(AutoConfig.for_model(model_type, **settings)).save_pretrained(folder)
    return folder


def gemma_3_with_images(make):
    vision = SIZES | {"image_size": 8, "patch_size": 4}
    return replaced(make, "gemma3", text_config=TEXT, vision_config=vision, mm_tokens_per_image=4)


def qwen_3_5(make):
    text = TEXT | {"layer_types": ["linear_attention", "full_attention"], "head_dim": 32}
    text |= {f"linear_{part}_head_dim": 4 for part in ("key", "value")}
    text |= {f"linear_num_{part}_heads": 2 for part in ("key", "value")}
    vision = {"depth": 1, "hidden_size": 8, "num_heads": 2, "intermediate_size": 8}
    return replaced(make, "qwen3_5", text_config=text, vision_config=vision)


def t5_gemma(make):
    return replaced(make, "t5gemma", encoder=TEXT, decoder=TEXT | {"hidden_size": 8})


def t5_encoder_alone(make):
    sizes = {"vocab_size": 57, "d_model": 16, "d_kv": 8, "d_ff": 24, "num_layers": 2}
    return replaced(make, "t5", transformers.T5EncoderModel, num_heads=2, **sizes)


@pytest.mark.parametrize(
    "build", [deberta_v3, gemma_3, gemma_3_with_images, qwen_3_5, t5_gemma, t5_encoder_alone]
)
def test_it_trains_exports_and_scores(cli, fit, stored, encoder_folder, tmp_path, capsys, build):
    folder = build(encoder_folder)
    run = fit(tmp_path / "run", encoder=folder, steps=2)
    assert "lacks weights" not in capsys.readouterr().err
    result = cli("export", run, "--out", bundle := tmp_path / "bundle")
    assert result.status == 0, result.err
    assert str(folder) not in (bundle / "encoder.json").read_text()

    scorer, table = Scorer.load(bundle, batch_size=5), stored(run)
    np.testing.assert_allclose(scorer.predict(table)["score"], table["score"], atol=1e-5)
    assert np.ptp(scorer.probabilities(["a <image_soft_token>", "other words"])) > 1e-5

    encoder, _ = load_pretrained(str(folder), "mean")
    encoder.freeze_lower(1)
    trained = [name for name, weight in encoder.named_parameters() if weight.requires_grad]
    assert any(".1." in name for name in trained)
    assert not [name for name in trained if "embed" in name or "layers.0." in name]
