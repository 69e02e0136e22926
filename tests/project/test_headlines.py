"""The README's table of speeds says what the benchmarks' results do."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
MEAN, OF_TRIANGLES = "**geometric mean**", "**mean of ordinary triangles**"
# For each task, the file, row and column of the CPU's figure and of the GPU's.
SOURCES = {
    "a triangle, many times": [("cpu", MEAN, "MKL"), ("gpu", OF_TRIANGLES, "SpSV")],
    "the same with a block of right-hand sides": [
        ("cpu", MEAN, "MKL, 16"),
        ("gpu", OF_TRIANGLES, "SpSM, 8"),
    ],
    "a triangle, once": [("cpu", MEAN, "one-shot, MKL"), ("gpu", OF_TRIANGLES, "one-shot / cupyx")],
    "a triangle's solve and gradients, in PyTorch": [("gradients", MEAN, "PyTorch")],
    "a general system's, in a training loop": [("training", MEAN, "PyTorch")],
    "one general system, set-up included": [
        ("preconditioners", MEAN, "time over the best peer's"),
        ("gpu", "**mean of jobs**", "cusparse"),
    ],
}


def tables(text):
    """Each as its rows by their first cells, and each row as its cells by their headings."""
    for table in re.findall(r"(?:^\|.*\n)+", text, re.M):
        head, _, *rows = ([*map(str.strip, line.split("|")[1:-1])] for line in table.splitlines())
        yield {row[0]: dict(zip(head, row, strict=True)) for row in rows}


def headlines():
    return next(tables((ROOT / "README.md").read_text().partition("## Speed")[2]))


def speed(name, row, column):
    found = tables((ROOT / f"benchmarks/results/{name}.md").read_text())
    figure = float(next(table[row][column] for table in found if column in table.get(row, ())))
    return 1 / figure if column.startswith("time over") else figure


def test_every_row_has_a_source():
    assert headlines().keys() == SOURCES.keys()


@pytest.mark.parametrize("task", SOURCES)
def test_a_headline_is_its_result_to_two_digits(task):
    quoted = re.findall(r"([\d.]+)x ", " ".join(headlines()[task].values()))
    assert [*map(float, quoted)] == [float(f"{speed(*own):.2g}") for own in SOURCES[task]]
