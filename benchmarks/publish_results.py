"""Copy finished studies' figures and tables, and the main one's plot, into docs/results/.

python benchmarks/publish_results.py runs/public
"""

import argparse
import base64
import json
import shutil
from pathlib import Path

from marginal_abuse.reports.study_plots import forest

RESULTS = Path(__file__).parent.parent / "docs" / "results"


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folder", type=Path, help="The `--out` of `compare`.")
    for path in sorted(parser.parse_args().folder.glob("studies/*/summary.json")):
        study, target = path.parent, RESULTS / path.parent.name
        target.mkdir(parents=True, exist_ok=True)
        for name in ("results.csv", "trials.csv", "tables.md"):
            if (study / name).exists():
                shutil.copyfile(study / name, target / name)
        summary = json.loads(path.read_text())
        for cell in summary["cells"] if study.name == "public" else ():
            picture = base64.b64decode(forest(summary, cell).partition(",")[2])
            (target / f"{cell['data']}.png").write_bytes(picture)
        print(target)


if __name__ == "__main__":
    main()
