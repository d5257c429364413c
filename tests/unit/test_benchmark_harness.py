"""The benchmarks' verdicts, tables, chart and timing helpers."""

import csv
import json
from dataclasses import asdict
from xml.etree import ElementTree

import pytest

from benchmarks.__main__ import render
from benchmarks.harness.rows import BEGIN, END, Figure, Results, Row, summary
from benchmarks.harness.timing import calibrate, interleave


def row(ours, theirs, work="work", **more):
    left, right = (value and Figure.of([value], "ms") for value in (ours, theirs))
    return Row(work, "ms", left, "a <peer>", right, **more)


@pytest.mark.parametrize(
    ("result", "verdict"),
    [
        (row(1.02, 1, at_most=1.03), "met"),
        (row(1.04, 1, at_most=1.03), "missed"),
        (row(3, 1, at_least=2), "met"),
        (row(1, 3, at_least=2), "missed"),
        (row(0.001, 0.005, compare="excess", at_most=2), "met"),
        (row(0.001, 0.005, compare="distance", at_most=2), "missed"),
        (row(0.3, None, compare="alone", at_most=256), "missed"),
        (row(1, None, at_most=1), "not run"),
        (row(1, 1), "shown"),
        (Row("work", failure="wrong result"), "failed"),
    ],
)
def test_verdicts(result, verdict):
    assert result.verdict == verdict


def test_spread_is_the_extremes_of_a_few_samples_and_the_quartiles_of_many():
    assert Figure.of([3, 1, 2], "ms") == Figure(2000, 1000, 3000, 3)
    assert Figure.of(range(101), "GB/s", 99) == Figure(99, 25, 75, 101)


def test_contenders_take_turns_and_warming_up_is_not_counted():
    clock = iter(range(6))
    samples = interleave(dict.fromkeys("ab", clock.__next__), rounds=2, warm=1)
    assert samples == {"a": [2, 5], "b": [3, 4]}


def test_calibration_ends_just_over_the_time():
    size = calibrate(lambda n: 1e-4 + (n / 5000) ** 3, unit=64, seconds=1, power=3)
    assert size % 64 == 0
    assert 5000 <= size < 5500


def test_rendering_merges_runs_and_leaves_the_rest_of_the_page(tmp_path):
    runs = [
        Results("CPU", "host", False, [row(9, 1, at_most=2), row(3, 1, "other", at_most=2)]),
        Results("GPU", "host", False, [Row("lost", failure="a | b\nc")]),
        Results("CPU", "host", False, [row(1.5, 1, at_most=2)]),
    ]
    files = [tmp_path / f"{number}.json" for number in range(len(runs))]
    for file, run in zip(files, runs, strict=True):
        file.write_text(json.dumps(asdict(run)))
    page = tmp_path / "page.md"
    page.write_text(f"before\n{BEGIN}\nstale\n{END}\nafter\n")
    render(files, page)
    text = page.read_text(encoding="utf-8")
    assert text.startswith(f"before\n{BEGIN}\n")
    assert text.endswith(f"{END}\nafter\n")
    assert "stale" not in text
    with (tmp_path / "page.csv").open(encoding="utf-8", newline="") as file:
        _, first, _, failed = csv.reader(file)
    assert first == ["CPU", "work", "1,500 ms", "a <peer>", "1,000 ms", "1.5x", "≤ 2x", "met"]
    assert failed[-1] == "failed: a | b\nc"
    bars = ElementTree.parse(tmp_path / "page.svg").findall(".//{*}rect[@class]")
    assert [bar.get("class") for bar in bars] == ["met", "missed"]


def test_the_summary_has_a_line_for_each_headline_and_a_column_for_each_machine():
    runs = [
        Results("CPU", "host", False, [row(1, 1, "other"), row(3, 2, "work of 4 KiB")]),
        Results("GPU", "host", False, [row(1, None, "work of 8 KiB")]),
    ]
    assert summary(runs, {"Asked": ("work", "a <"), "Absent": ("work", "b")}).splitlines()[2:] == [
        "| Asked | **3,000 ms**, beside 2,000 for a <peer> | **1,000 ms** |",
        "| Absent | not run | not run |",
    ]
