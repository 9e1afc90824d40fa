"""`demo`: the main job on a simulated corpus."""

from pathlib import Path

from marginal_abuse.commands.options import command_parser
from marginal_abuse.presets import preset

_FIGURES = ("n_items", "pr_auc", "roc_auc", "f1", "accuracy", "cross_entropy")


def main(args: list[str]) -> None:
    parser = command_parser("demo", "Train and test on a simulated corpus. Nothing is downloaded.")
    parser.add_argument("--out", type=Path | None, help="The run folder; by default, under runs/.")
    out = parser.parse_args(args).out

    from marginal_abuse.reports.terminal import print_table, print_text
    from marginal_abuse.training.lightning_cli import run

    configs = [f"--config={preset('data', 'simulated')}"]
    configs.append(f"--config={preset('method', 'majority_soft')}")
    folder = [f"--trainer.default_root_dir={out}"] if out else []
    fitted = run(["fit", *configs, "--model.encoder=scratch", "--trainer.devices=1", *folder])
    assert fitted is not None
    rows = []
    for command, split in (("validate", "validation"), ("test", "test")):
        result = run(
            [command, f"--ckpt_path={fitted.metrics['checkpoint']}", "--trainer.devices=1"]
        )
        assert result is not None
        rows.append([split, *(result.metrics[name] for name in _FIGURES)])
    title = "A tiny BERT trained on soft majority votes, on simulated texts and raters"
    print_table(title, ["split", *_FIGURES], rows)
    print_text(f"The run is in {fitted.folder}. Next:")
    print_text(f"  marginal-abuse evaluate {fitted.folder}")
    print_text("  marginal-abuse compare YOUR_LABELS.csv")
