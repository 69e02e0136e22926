"""The planner's cost model beside the times that ``gpu.py`` recorded for single plans.

Each plan is made again from its record, and played on the blocks that it ran on. This needs no GPU.
"""

import json
from functools import partial
from pathlib import Path

import cases
import numpy as np
import plans
import report
from scipy.optimize import least_squares

from trisolve._backends.cuda.planner import choose
from trisolve._backends.cuda.planner.cost import FITTED, Costs, estimate

# The model has no cost for polls that each miss the cache, so this case takes no part in a fit.
SCATTERED = "random 10^6"


def _model(matrix, record):
    """What gives the plan's predicted milliseconds for some costs."""
    columns, k, name = record["columns at a time"], record["k"], record["tiling"]
    plain = plans.graph(matrix, columns)
    if name == "shallow":
        return lambda costs: choose.shallow(plain, columns, costs).estimate.time(k) / 1e6
    graph = choose.graphs(plain, columns)[0 if name.startswith("chained") else -1]
    tiling = name.removeprefix("chained ").removesuffix(", whole")
    cuts = {own[0]: own[1:3] for own in choose.tiled(graph, tiling, columns)}
    runs, cut = cuts[name]
    if len(cut.tiles) - 1 != record["tiles"]:
        raise LookupError(f"the planner no longer makes the plan that was timed: {record}")
    played = partial(estimate, runs, cut, matrix.nnz, columns, blocks=record["blocks"])
    return lambda costs: played(costs).time(k) / 1e6


def recorded(results, folder):
    """(case, record, model) for each plan that was timed, of the matrices that are at hand."""
    known = {
        *cases.generated(),
        *cases.meshes(),
        cases.BATCH,
        cases.CHAIN_BEHIND,
        *cases.matrix_files(folder),
    }
    for case in (case for case in results["cases"] if case["name"] in known):
        if records := [record for key, record in case.items() if key.startswith("candidate ")]:
            matrix = cases.triangle(case["name"], folder, results.get("toy", False))
            yield from ((case["name"], record, _model(matrix, record)) for record in records)


def fitted(timings):
    """The costs with the least fourth powers of log(predicted / measured), held loosely to today's.

    Such powers make the worst misses count most.
    """

    def costs(logs):
        return Costs(*(FITTED * np.exp(logs)).tolist())

    def errors(logs):
        own = [np.log(model(costs(logs)) / record["ms"]) for _, record, model in timings]
        return np.r_[own * np.abs(own) / 0.1, 0.03 * logs]

    def slopes(logs):  # The model is a maximum of sums, so a tiny step would see only one of them.
        steps = 0.02 * np.eye(len(logs))
        return np.transpose([(errors(logs + step) - errors(logs - step)) / 0.04 for step in steps])

    return costs(least_squares(errors, np.zeros(len(FITTED)), slopes, max_nfev=30).x)


def rows(timings, costs):
    for name, record, model in timings:
        row = {"case": name} | {key: record[key] for key in ("tiling", "columns at a time", "k")}
        predicted = model(costs)
        yield row | {"ms": record["ms"], "predicted / measured": predicted / record["ms"]}


def main(arguments=None):
    parser = report.parser(__doc__)
    parser.add_argument("--results", type=Path, default=report.RESULTS / "gpu.json")
    parser.add_argument("--fit", action="store_true", help="find the constants anew")
    args = parser.parse_args(arguments)
    results = json.loads(args.results.read_text())
    timings = [*recorded(results, args.matrices)]
    costs = fitted([own for own in timings if own[0] != SCATTERED]) if args.fit else FITTED
    text = (
        f"`python benchmarks/cost_model.py{report.option(args)}`, for the times of "
        f"{results['commit']} on {results['device']}.\n\n{report.table([*rows(timings, costs)])}"
    )
    report.save(args.out, "cost_model.md", text)
    print(text, costs, sep="\n")


if __name__ == "__main__":
    main()
