import json

import onnx
import pytest
import torch
from transformers import AutoModel, AutoTokenizer

from marginal_abuse.encoding.encoder import Encoder, length_limit, load_pretrained
from marginal_abuse.encoding.tokenizer import Tokenizer
from marginal_abuse.errors import UserError
from marginal_abuse.serving.backends import import_onnxruntime
from marginal_abuse.serving.graphs import write_graph

TEXTS = ["a longer text than the others", "", "short"]
IDS = {"bos_token_id": 2, "eos_token_id": 3, "cls_token_id": 2, "sep_token_id": 3}


def inputs(tokenizer, texts=TEXTS, max_length=60):
    tokens = tokenizer.encode(texts, max_length)
    return [
        torch.from_numpy(a)
        for a in tokens.inputs(torch.arange(len(texts)).numpy(), tokenizer.pad_id)
    ]


@pytest.mark.parametrize("readout", ["mean", "first"])
@pytest.mark.parametrize(
    "model_type", ["bert", "roberta", "distilbert", "modernbert", "deberta-v2"]
)
def test_a_padded_batch_gives_each_texts_own_features(encoder_folder, model_type, readout):
    folder = encoder_folder(model_type, initializer_range=0.3, **IDS)
    encoder, tokenizer = load_pretrained(str(folder), readout)
    reference = AutoModel.from_pretrained(folder)
    ids, mask = inputs(tokenizer)
    rows = [
        reference(input_ids=row[None, :n])[0][0] for row, n in zip(ids, mask.sum(1), strict=True)
    ]
    expected = torch.stack([row.mean(0) if readout == "mean" else row[0] for row in rows])
    features = encoder.eval()(ids, mask)
    torch.testing.assert_close(features, expected, atol=1e-5, rtol=1e-4)

    rebuilt = Encoder.from_config(encoder.config_json, readout).eval()
    rebuilt.load_state_dict(encoder.state_dict())
    torch.testing.assert_close(rebuilt(ids, mask), features)


@pytest.mark.parametrize(
    ("model_type", "settings", "stored"),
    [
        ("bert", {}, False),
        ("xlm-roberta", {}, False),
        ("bert", {"is_decoder": True}, True),
        ("albert", {}, True),
    ],
)
def test_poolers_are_where_stored_weights_have_them(encoder_folder, model_type, settings, stored):
    encoder, _ = load_pretrained(str(encoder_folder(model_type, **settings)), "mean")
    encoder.freeze_unused()
    frozen = [name for name, p in encoder.named_parameters() if not p.requires_grad]
    assert len(frozen) == 2 * stored
    assert frozen == [name for name in encoder.state_dict() if "pooler" in name]


@pytest.mark.parametrize("model_type", ["bert", "distilbert", "modernbert", "deberta-v2", "gpt2"])
def test_freezing_the_lower_layers_leaves_the_upper_ones(encoder_folder, model_type):
    folder = encoder_folder(model_type, num_hidden_layers=3, **IDS)
    encoder, _ = load_pretrained(str(folder), "mean")
    with pytest.raises(UserError, match="the encoder has 3"):
        encoder.freeze_lower(4)
    encoder.freeze_lower(2)
    encoder.freeze_unused()
    for name, parameter in encoder.named_parameters():
        upper = ".2." in name or "final_norm" in name or "ln_f" in name
        assert (parameter.requires_grad, parameter.grad) == (upper, None), name
    assert encoder.model.training


def test_the_first_token_of_a_causal_decoder_is_refused(encoder_folder):
    for folder in (encoder_folder("gpt2", **IDS), encoder_folder("bert", is_decoder=True)):
        with pytest.raises(UserError, match="left to right"):
            load_pretrained(str(folder), "first")
    assert load_pretrained(str(encoder_folder("bert")), "first")[0].readout == "first"


def test_two_layers_are_read_side_by_side_in_torch_and_onnx(encoder_folder, tmp_path):
    folder = encoder_folder("bert", num_hidden_layers=4, initializer_range=0.3)
    encoder, tokenizer = load_pretrained(str(folder), "middle_and_last")
    ids, mask = inputs(tokenizer)
    states = AutoModel.from_pretrained(folder)(ids[2:, :7], output_hidden_states=True).hidden_states
    features = encoder.eval()(ids, mask).detach()
    assert (mask[2].sum(), features.shape[1]) == (7, encoder.width)
    torch.testing.assert_close(features[2], torch.cat([states[2], states[4]], -1)[0].mean(0))

    write_graph(encoder, path := tmp_path / "model.onnx", 60)
    session = import_onnxruntime().InferenceSession(path)
    (converted,) = session.run(None, {"input_ids": ids.numpy(), "attention_mask": mask.numpy()})
    torch.testing.assert_close(torch.from_numpy(converted), features, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("model_type", "readout", "n_spared"),
    [("bert", "native", 3), ("distilbert", "first", 3), ("bert", "mean", 0)],
)
def test_onnx_spares_the_tokens_that_are_never_read(
    encoder_folder, tmp_path, model_type, readout, n_spared
):
    folder = encoder_folder(model_type, initializer_range=0.3)
    encoder, tokenizer = load_pretrained(str(folder), readout)
    write_graph(encoder.eval(), path := tmp_path / "model.onnx", 60)
    model = onnx.load(path)
    products = [node.output[0] for node in model.graph.node if node.op_type == "MatMul"]
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in products)
    session = import_onnxruntime().InferenceSession(model.SerializeToString())
    ids, mask = inputs(tokenizer)
    features, *steps = session.run(None, {"input_ids": ids.numpy(), "attention_mask": mask.numpy()})
    torch.testing.assert_close(torch.from_numpy(features), encoder(ids, mask), atol=1e-4, rtol=1e-4)
    assert sum(step.shape[-2] == 1 for step in steps) == n_spared


@pytest.mark.parametrize("model_type", ["bert", "roberta", "distilbert"])
def test_common_encoders_never_wait_for_the_device(encoder_folder, model_type):
    encoder, tokenizer = load_pretrained(str(encoder_folder(model_type)), "mean")
    # A tensor on the meta device has no values, so reading one back raises.
    assert encoder.to("meta")(*(tensor.to("meta") for tensor in inputs(tokenizer))).is_meta


def test_half_precision_weights_load_as_float32_with_dropout_on(encoder_folder):
    encoder, tokenizer = load_pretrained(str(encoder_folder("bert", torch.float16)), "mean")
    for module in (encoder, Encoder.from_config(encoder.config_json, "mean")):
        assert {p.dtype for p in module.parameters()} == {torch.float32}
        assert all(part.training for part in module.modules())
    assert not torch.equal(encoder(*inputs(tokenizer)), encoder(*inputs(tokenizer)))


def test_a_folder_without_tokenizer_files_is_refused(encoder_folder):
    folder = encoder_folder("bert")
    for path in folder.glob("tokenizer*"):
        path.unlink()
    with pytest.raises(UserError, match="tokenizer"):
        load_pretrained(str(folder), "mean")


@pytest.mark.parametrize(("model_type", "limit"), [("bert", 66), ("roberta", 65)])
def test_the_length_limit_is_the_longest_input_that_works(encoder_folder, model_type, limit):
    encoder, tokenizer = load_pretrained(str(encoder_folder(model_type)), "mean")
    assert [length_limit(encoder, wanted) for wanted in (9, 900)] == [9, limit]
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
