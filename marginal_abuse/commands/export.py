"""`export RUN --out BUNDLE`: a model to deploy."""

import logging
import shlex

from jsonargparse import ActionYesNo

from marginal_abuse.commands.options import command_parser

log = logging.getLogger(__name__)


def main(args: list[str]) -> None:
    parser = command_parser(
        "export",
        "Write a trained model as a bundle: a folder that `score` and `serve` load. It takes the "
        "threshold that `evaluate` chose, or else the one with the best F1 on the validation "
        "items.",
    )
    add = parser.add_argument
    add("run", metavar="RUN", help="The run folder that `fit` wrote.")
    add("--out", metavar="BUNDLE", required=True, help="A new or empty folder.")
    add(
        "--onnx",
        action=ActionYesNo,
        default=None,
        help="Add an ONNX copy of the model, which gives the same scores faster and without "
        "torch. By default it is added if the `onnx` extra is installed and the encoder converts.",
    )
    for flag, summary in (
        (
            "--int8",
            "Also add a copy with 8-bit weights, which is faster still, if it ranks the validation "
            "texts about as well. It gets its own threshold, and becomes the bundle's default.",
        ),
        (
            "--transformers",
            "Add BUNDLE/transformers, which transformers' pipeline loads. The run must "
            "come from `distil`, or from `fit --model.readout native`.",
        ),
        ("--overwrite", "Replace the bundle at --out."),
    ):
        add(flag, action="store_true", help=summary)
    add(
        "--int8_tolerance",
        type=float,
        default=0.005,
        help="The most PR AUC that the 8-bit model may lose. With several questions, classes or "
        "grades, this is the mean over them.",
    )
    options = parser.parse_args(args)
    if options.int8 and options.onnx is False:
        parser.error(
            "The 8-bit model is made from the ONNX one, so --int8 cannot go with --no_onnx."
        )

    from marginal_abuse.shipping import export  # SciPy would slow `--help` down

    out = shlex.quote(str(export(**options.as_dict()).path))
    log.info(f"Wrote {out}. Next: marginal-abuse score {out} TEXTS.csv, or serve {out}")
