"""A new user's first minute: the README's example and the quickstart, from an empty cache."""

import os
import re
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import report

ROOT = Path(__file__).parents[1]
# Without a GPU the README installs no CuPy, whose import would count.
WITHOUT_CUPY = "import sys; sys.modules['cupy'] = None\n"


def programs(checkout, toy):
    example = re.search(r"```python\n(.*?)```", (checkout / "README.md").read_text(), re.S)[1]
    found = {"the README's example": "\n".join(re.findall(r"^>>> (.*)", example, re.M))}
    if not toy:
        found["the quickstart"] = (checkout / "examples/quickstart.py").read_text()
    return found


def seconds(program, checkout, cache):
    """For the whole process. It starts in the checkout, and so imports that."""
    command = [sys.executable, "-c", WITHOUT_CUPY + program]
    settings = {"cwd": checkout, "env": os.environ | {"NUMBA_CACHE_DIR": cache}}
    return report.timed(
        lambda: subprocess.run(command, check=True, capture_output=True, **settings)
    )[0]


def cold_and_warm(program, checkout):
    with TemporaryDirectory() as cache:
        return [seconds(program, checkout, cache) for _ in range(2)]


def main(arguments=None):
    parser = report.parser(__doc__, matrices=False)
    parser.add_argument("--against", type=Path, help="another checkout, to time in turns")
    args = parser.parse_args(arguments)
    checkouts, rows = [ROOT, *filter(None, [args.against])], []
    for name in programs(ROOT, args.toy):
        rounds = [
            [cold_and_warm(programs(own, args.toy)[name], own) for own in checkouts]
            for _ in range(1 if args.toy else 5)
        ]
        (cold, warm), *other = np.median(rounds, axis=0).tolist()
        rows.append({"program": name, "seconds, empty cache": cold, "seconds, full cache": warm})
        if other:
            rows[-1] |= {"empty, over the other's": cold / other[0][0]}
    text = f"`python benchmarks/startup.py` on {report.machine()}.\n\n{report.table(rows)}"
    report.save(args.out, "startup.md", text)
    print(text)


if __name__ == "__main__":
    main()
