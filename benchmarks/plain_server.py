"""The server that a team would write itself: one FastAPI route around transformers' pipeline.

python -m benchmarks.plain_server BUNDLE --port 8000
"""

import argparse
from pathlib import Path
from typing import Annotated

import uvicorn
from fastapi import Body, FastAPI

from benchmarks.stock_pipeline import stock_pipeline

Texts = Annotated[list[str], Body(embed=True)]


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("bundle", type=Path)
    parser.add_argument("--port", type=int, default=8000)
    parser.add_argument("--serial", action="store_true", help="Take one request at a time.")
    options = parser.parse_args()
    app, pipeline = FastAPI(), stock_pipeline(options.bundle)

    def score(texts: Texts):  # FastAPI runs this on a pool of threads
        return {"results": [{"score": score} for score in pipeline(texts)]}

    async def score_serially(texts: Texts):
        return score(texts)

    app.post("/score")(score_serially if options.serial else score)
    uvicorn.run(app, host="127.0.0.1", port=options.port, log_level="warning")


if __name__ == "__main__":
    main()
