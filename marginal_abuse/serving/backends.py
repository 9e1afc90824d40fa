"""The runtimes that can run a bundle's encoder. Each is imported only if it is chosen."""

import logging
import os
from collections.abc import Callable, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from marginal_abuse.errors import UserError, listed
from marginal_abuse.serving.bundle import CONFIG, ENCODER, GRAPHS, Bundle

if TYPE_CHECKING:
    from marginal_abuse.encoding.encoder import Encoder

logger = logging.getLogger(__name__)

Backend = Callable[[Sequence[NDArray[np.int64]]], NDArray[np.float32]]
"""From `Tokens.inputs`, each [texts, tokens], to features [texts, width]."""

INPUTS = ("input_ids", "attention_mask", "token_type_ids")
BACKENDS = ("auto", "torch", "onnx", "int8")
ONNX_EXTRA = "pip install 'marginal-abuse[onnx]'"


def choose_backend(bundle: Bundle, name: str, device: str) -> str:
    """Turn `auto` into the fastest backend at hand, and refuse one that cannot run."""
    if name not in BACKENDS:
        raise UserError(f"There is no backend {name!r}. Choose from {listed(BACKENDS)}.")
    graphs = [backend for backend in ("int8", "onnx") if GRAPHS[backend] in bundle.files]
    if name == "auto":
        if gone := [own for own in graphs if not (bundle.folder / GRAPHS[own]).is_file()]:
            logger.warning(f"Not using {listed(gone)}: the files are gone from {bundle.folder}.")
            graphs = [own for own in graphs if own not in gone]
        if not graphs or device != "cpu":
            return "torch"
        if find_spec("onnxruntime"):
            return graphs[0]
        logger.warning("Using torch, because onnxruntime is not installed: %s", ONNX_EXTRA)
        return "torch"
    if name != "torch":
        if name not in graphs:
            raise UserError(f"{bundle.folder} has no {name} model. Export it with --{name}.")
        if device != "cpu":
            raise UserError(f"The {name} backend runs on the CPU. Use torch for {device!r}.")
        if not find_spec("onnxruntime"):
            raise UserError(f"The {name} backend needs onnxruntime: {ONNX_EXTRA}")
    return name


def load_backend(bundle: Bundle, name: str, device: str) -> Backend:
    if name == "torch":
        return _torch(bundle, device)
    graph = GRAPHS[name]
    if f"{graph}.data" in bundle.files:  # the weights of a graph past 2 GB
        bundle.checked(f"{graph}.data")
    return _onnx(bundle.checked(graph))


def import_onnxruntime() -> Any:
    """ONNX Runtime, with its usage reports off."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    return onnxruntime


def chosen_threads() -> int:
    """What `OMP_NUM_THREADS` asks for, as torch reads it. With 0, a runtime takes every core."""
    threads = os.environ.get("OMP_NUM_THREADS", "")
    return int(threads) if threads.isdecimal() else 0


def _onnx(path: Path) -> Backend:
    runtime = import_onnxruntime()
    options = runtime.SessionOptions()
    options.intra_op_num_threads = chosen_threads()
    options.add_session_config_entry("session.force_spinning_stop", "1")  # idle between passes
    try:
        session = runtime.InferenceSession(
            path,
            options,
            providers=["CPUExecutionProvider"],
            disabled_optimizers=["SkipLayerNormFusion"],  # slower than the two steps that it joins
        )
    except Exception as error:  # its errors share no narrower base
        raise UserError(
            f"onnxruntime {runtime.__version__} cannot load {path}. Upgrade it, or use the torch "
            f"backend. ({error})"
        ) from error
    return lambda inputs: session.run(None, dict(zip(INPUTS, inputs, strict=False)))[0]


def load_encoder(bundle: Bundle) -> "Encoder":
    config, weights = bundle.checked(CONFIG), bundle.checked(ENCODER)
    try:
        import safetensors.torch
        import torch

        from marginal_abuse.encoding.encoder import Encoder
    except ImportError as error:
        raise UserError(
            f"The torch backend needs torch and transformers ({error}). A bundle that is exported "
            "with --onnx needs only onnxruntime."
        ) from error

    with torch.random.fork_rng([]):  # initial weights must not move the caller's generator
        encoder = Encoder.from_config(config.read_text(encoding="utf-8"), bundle.readout)
    try:
        encoder.model.load_state_dict(safetensors.torch.load_file(weights))
    except RuntimeError as error:
        raise UserError(f"{weights} does not fit this release of transformers. {error}") from error
    return encoder


def _torch(bundle: Bundle, device: str) -> Backend:
    encoder = load_encoder(bundle)
    import torch

    try:
        encoder.to(device).eval()
    except (RuntimeError, AssertionError) as error:
        raise UserError(f"Cannot use the device {device!r}: {error}") from error

    @torch.inference_mode()
    def features(inputs: Sequence[NDArray[np.int64]]) -> NDArray[np.float32]:
        return encoder(*(torch.from_numpy(array).to(device) for array in inputs)).cpu().numpy()

    return features
