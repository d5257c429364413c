"""Measure kernq beside its peers, or put the results of earlier runs into the docs."""

import argparse
import json
import shutil
import signal
import sys
from pathlib import Path

from benchmarks.harness.chart import chart
from benchmarks.harness.rows import Results, between_markers, every_figure, merged, summary
from benchmarks.subjects import HEADLINES, NAMES, OVERHEAD

_ROOT = Path(__file__).parents[1]
_SECONDS = {"sycl": 1600, "cuda": 450}


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("names", nargs="*", metavar="NAME", help=f"overhead, or any of {', '.join(NAMES)}")
    add("--backend", choices=_SECONDS, default="cuda" if shutil.which("nvidia-smi") else "sycl")
    add("--quick", action="store_true", help="small sizes, only to see that it all works")
    add("--out", type=Path, default=_ROOT / ".venv/benchmarks", metavar="DIR")
    add("--seconds", type=float, help="the most for the whole run: 1600 on sycl, 450 on cuda")
    add("--render", nargs="+", type=Path, metavar="JSON", help="write them into docs/benchmarks.*")
    options = parser.parse_args()
    names = [n for name in options.names for n in (OVERHEAD if name == "overhead" else [name])]
    if unknown := [name for name in names if name not in NAMES]:
        parser.error(f"there is no subject {unknown[0]}. Choose from: {', '.join(NAMES)}")
    if options.render:
        render(options.render, _ROOT / "docs/benchmarks.md")
        return 0
    sys.path += [str(_ROOT / "client"), str(_ROOT / "server")]  # in case kernq is not installed
    from benchmarks.harness.runner import run

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that it tidies up
    seconds = options.seconds or _SECONDS[options.backend]
    results = run(names or [*NAMES], options.backend, options.quick, options.out, seconds)
    print(f"The results are in {options.out / options.backend}.json, .md and .svg.")
    return any(row.failure for row in results.rows)


def render(files: list[Path], page: Path) -> None:
    runs = merged([Results.from_json(json.loads(file.read_text())) for file in files])
    picture, table = page.with_suffix(".svg"), page.with_suffix(".csv")
    hosts = " ".join(f"{run.device}: {run.host}." for run in runs)
    parts = [summary(runs, HEADLINES), f"{hosts} [Every figure]({table.name}) has its spread."]
    parts.append(f"![Ratios and their targets]({picture.name})")
    text = between_markers(page.read_text(encoding="utf-8"), "\n\n".join(parts))
    page.write_text(text, encoding="utf-8")
    table.write_text(every_figure(runs), encoding="utf-8")
    picture.write_text(chart(runs), encoding="utf-8")


if __name__ == "__main__":
    sys.exit(main())
