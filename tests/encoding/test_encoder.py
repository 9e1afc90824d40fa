import json

import pytest
import torch
from torch.nn import functional
from transformers import AutoModel, AutoTokenizer

from marginal_abuse.encoding import kernels
from marginal_abuse.encoding.encoder import Encoder
from marginal_abuse.encoding.lean import supports_lean
from marginal_abuse.encoding.pretrained import length_limit, load_pretrained
from marginal_abuse.encoding.tokenizer import Tokenizer
from marginal_abuse.errors import UserError

TEXTS = ["a longer text than the others", "", "short"]
IDS = {"bos_token_id": 2, "eos_token_id": 3, "cls_token_id": 2, "sep_token_id": 3}


def inputs(tokenizer, texts=TEXTS, max_length=60):
    tokens = tokenizer.encode(texts, max_length)
    return [
        torch.from_numpy(a) for a in tokens.pad(torch.arange(len(texts)).numpy(), tokenizer.pad_id)
    ]


@pytest.mark.parametrize("readout", ["mean", "first"])
@pytest.mark.parametrize(
    ("model_type", "lean"),
    [
        ("bert", True),
        ("roberta", True),
        ("distilbert", True),
        ("modernbert", False),
        ("deberta-v2", False),
    ],
)
def test_features_and_gradients_equal_transformers_own(encoder_folder, model_type, lean, readout):
    folder = encoder_folder(model_type, initializer_range=0.3, **IDS)
    encoder, tokenizer = load_pretrained(str(folder), readout)
    assert encoder.lean == lean
    reference = AutoModel.from_pretrained(folder)
    ids, mask = inputs(tokenizer)
    rows = [
        reference(input_ids=row[None, :n])[0][0] for row, n in zip(ids, mask.sum(1), strict=True)
    ]
    expected = torch.stack([row.mean(0) if readout == "mean" else row[0] for row in rows])
    features = encoder.eval()(ids, mask)
    torch.testing.assert_close(features, expected, atol=1e-5, rtol=1e-4)
    direction = torch.randn_like(expected)
    torch.autograd.backward([features, expected], [direction, direction])
    for name, parameter in encoder.model.named_parameters():
        torch.testing.assert_close(
            parameter.grad, reference.get_parameter(name).grad, atol=1e-3, rtol=1e-3
        )

    rebuilt = Encoder.from_config(encoder.config_json, readout).eval()
    rebuilt.load_state_dict(encoder.state_dict())
    torch.testing.assert_close(rebuilt(ids, mask), features)


def test_a_variant_that_the_lean_pass_would_get_wrong_does_not_use_it(encoder_folder):
    causal = encoder_folder("bert", is_decoder=True, initializer_range=0.3)
    assert not supports_lean(AutoModel.from_pretrained(causal))


def test_half_precision_weights_load_as_float32_with_dropout_on(encoder_folder):
    encoder, tokenizer = load_pretrained(str(encoder_folder("bert", torch.float16)), "mean")
    for module in (encoder, Encoder.from_config(encoder.config_json, "mean")):
        assert {p.dtype for p in module.parameters()} == {torch.float32}
        assert all(part.training for part in module.modules())
    assert not torch.equal(encoder(*inputs(tokenizer)), encoder(*inputs(tokenizer)))


def test_training_mode_without_dropout_equals_evaluation(encoder_folder):
    rates = {"hidden_dropout_prob": 1e-9, "attention_probs_dropout_prob": 1e-9}
    encoder, tokenizer = load_pretrained(
        str(encoder_folder("bert", initializer_range=0.3, **rates)), "mean"
    )
    torch.testing.assert_close(encoder(*inputs(tokenizer)), encoder.eval()(*inputs(tokenizer)))


def test_a_folder_without_tokenizer_files_is_refused(encoder_folder):
    folder = encoder_folder("bert")
    for path in folder.glob("tokenizer*"):
        path.unlink()
    with pytest.raises(UserError, match="tokenizer"):
        load_pretrained(str(folder), "mean")


@pytest.mark.parametrize(("model_type", "limit"), [("bert", 66), ("roberta", 65)])
def test_the_length_limit_is_the_longest_input_that_works(encoder_folder, model_type, limit):
    encoder, tokenizer = load_pretrained(str(encoder_folder(model_type)), "mean")
    assert length_limit(encoder) == limit
    encoder(*inputs(tokenizer, ["a " * 900], limit))
    with pytest.raises((IndexError, RuntimeError)):
        encoder(*inputs(tokenizer, ["a " * 900], limit + 1))


def test_the_tokenizer_agrees_with_its_source_and_marks_what_it_cuts(encoder_folder):
    source = AutoTokenizer.from_pretrained(encoder_folder("bert"))
    source(TEXTS, truncation=True, max_length=4)  # sticks to the backend
    tokenizer = Tokenizer.from_transformers(source)
    expected = source(TEXTS, truncation=True, max_length=9, padding=True)
    assert inputs(tokenizer, max_length=9)[0].tolist() == expected["input_ids"]
    assert tokenizer.encode(TEXTS, 9).truncated.tolist() == [True, False, False]
    assert source.sep_token_id not in tokenizer.split(["a [SEP] b"])[0]


def test_a_tokenizer_written_in_python_is_rebuilt_from_its_files():
    from transformers import ByT5Tokenizer

    source = ByT5Tokenizer()
    assert Tokenizer.from_transformers(source).encode(["é b"], 9).ids.tolist() == source.encode(
        "é b"
    )


def test_a_stored_config_cannot_name_code(encoder_folder):
    encoder, _ = load_pretrained(str(encoder_folder("bert")), "mean")
    config = json.loads(encoder.config_json) | {"attn_implementation": "no-such-kernel"}
    assert (
        Encoder.from_config(json.dumps(config), "mean").model.config._attn_implementation == "sdpa"
    )


def test_dropout_has_the_right_rate_and_follows_torchs_seed():
    torch.manual_seed(0)
    first, second = (kernels.dropout(torch.ones(1001, 199), 0.1) for _ in range(2))
    assert (first == 0).float().mean() == pytest.approx(0.1, abs=0.003)
    assert first.mean() == pytest.approx(1, abs=0.004)
    assert ((first == 0) & (second == 0)).float().mean() == pytest.approx(0.01, abs=0.001)
    torch.manual_seed(0)
    assert torch.equal(kernels.dropout(torch.ones(1001, 199), 0.1), first)


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
@pytest.mark.parametrize(("inner", "outer"), [(8, 24), (24, 8)])
def test_the_onednn_layer_equals_torchs(inner, outer):
    tensors = [
        torch.randn(*shape, requires_grad=True) for shape in ((5, inner), (outer, inner), (outer,))
    ]
    ours, theirs = kernels.OneDnnLinear.apply(*tensors), functional.linear(*tensors)
    direction = torch.randn(5, outer)
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(
        *(torch.autograd.grad(y, tensors, direction) for y in (ours, theirs))
    )
