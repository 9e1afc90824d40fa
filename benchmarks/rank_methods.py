"""Rank the methods of the published studies on validation, which is how the default is chosen.

python benchmarks/rank_methods.py
"""

from pathlib import Path

import polars as pl

RESULTS = Path(__file__).parent.parent / "docs" / "results"


def main():
    runs = pl.concat(
        pl.read_csv(RESULTS / study / "results.csv") for study in ("public", "public_small")
    )
    figures = pl.col("val_pr_auc", "val_cross_entropy")
    by_data = runs.group_by("data", "method").agg(figures.mean())
    ranked = by_data.with_columns(rank=pl.col("val_pr_auc").rank(descending=True).over("data"))
    means = ranked.group_by("method").agg(pl.col("rank").mean(), figures.mean())
    print("| Method | Mean rank | Mean PR AUC | Mean cross-entropy |\n| --- | ---: | ---: | ---: |")
    for method, rank, pr_auc, cross_entropy in means.sort("rank", "val_cross_entropy").rows():
        print(f"| `{method}` | {rank:.1f} | {pr_auc:.3f} | {cross_entropy:.3f} |")


if __name__ == "__main__":
    main()
