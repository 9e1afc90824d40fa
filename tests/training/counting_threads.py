"""main.py, which also prints whether gloo's threads outlive the program.

One that does can abort the process as Python shuts down. That happens only now and then, on a busy
machine, so the tests count threads and do not wait for the abort.
"""

import atexit
import sys
from contextlib import suppress
from pathlib import Path


def gloo_threads():
    count = 0
    for name in Path("/proc/self/task").glob("*/comm"):
        with suppress(OSError):  # the thread has just ended
            count += "gloo_runloop" in name.read_text()
    return count


if __name__ == "__main__":
    at_the_end = []
    # The first to be registered is the last to run.
    atexit.register(lambda: print(f"gloo threads: {at_the_end[0]}, then {gloo_threads()}."))

    from marginal_abuse.cli import main

    try:
        sys.exit(main())
    finally:
        at_the_end.append(gloo_threads())
