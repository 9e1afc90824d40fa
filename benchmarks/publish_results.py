"""Copy finished studies' figures and tables, and the main one's plot, into docs/results/.

python benchmarks/publish_results.py runs/public
"""

import argparse
import base64
import re
import shutil
from pathlib import Path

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
        if study.name == "public":  # the page's first picture shows the gains
            picture = re.search('png;base64,([^"]+)', (study / "report.html").read_text("utf-8"))
            (target / "md_agreement.png").write_bytes(base64.b64decode(picture[1]))
        print(target)


if __name__ == "__main__":
    main()
