"""Copy finished studies' figures, tables and plots into docs/results/. No text is copied.

python benchmarks/publish_results.py runs/public
"""

import argparse
import base64
import json
import shutil
from pathlib import Path

from marginal_abuse.reports.study_plots import curves, forest

RESULTS = Path(__file__).parent.parent / "docs" / "results"


def plots(summary):
    """A study with an axis gets its curves, and any other a forest plot for each data set."""
    if summary["axes"]:
        return curves(summary)
    return [(cell["data"], forest(summary, cell)) for cell in summary["cells"]]


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folder", type=Path, help="The `--out` of `compare`.")
    for path in sorted(parser.parse_args().folder.glob("studies/*/summary.json")):
        study, target = path.parent, RESULTS / path.parent.name
        target.mkdir(parents=True, exist_ok=True)
        for name in ("results.csv", "trials.csv", "tables.md"):
            if (study / name).exists():
                shutil.copyfile(study / name, target / name)
        for label, uri in plots(json.loads(path.read_text())):
            (target / f"{label}.png").write_bytes(base64.b64decode(uri.partition(",")[2]))
        print(target)


if __name__ == "__main__":
    main()
