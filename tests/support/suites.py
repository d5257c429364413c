"""Judges `kernq exec` by other projects' tests, which it takes from their packages.

Run it as `make suites`. Each runs under `kernq exec`, with the options that follow the names.
"""

import argparse
import re
import subprocess
import sys
import tarfile
from collections import Counter
from importlib.metadata import version
from xml.etree import ElementTree

from kernqd import toolchains
from tests.support.daemon import ROOT, environment

FOLDER = ROOT / ".venv/suites"
LEAST_SHARE = 0.95
_SECONDS = 600  # for one test
_OUTCOMES = {"failure": "fail", "error": "fail", "skipped": "skip"}


def by_pytest(execute, folder, *arguments):
    """Return each test's outcome. A run that breaks off counts as a crash."""
    report = folder / "report.xml"
    report.unlink(missing_ok=True)
    own = ["-c", "/dev/null", "--rootdir", folder, "-p", "no:cacheprovider", "--junit-xml", report]
    command = [*execute, sys.executable, "-m", "pytest", "-q", "--timeout", _SECONDS, *own]
    variables = environment(PYOPENCL_TEST="kernq")
    done = subprocess.run([*map(str, [*command, *arguments])], cwd=folder, env=variables)
    if done.returncode not in (0, 1) or not report.exists():
        return {"the run": "crash"}
    return {
        f"{case.get('classname')}.{case.get('name')}": next(
            (_OUTCOMES[part.tag] for part in case if part.tag in _OUTCOMES), "pass"
        )
        for case in ElementTree.parse(report).iter("testcase")
    }


def pyopencl(execute, folder):
    name = f"pyopencl-{version('pyopencl')}"
    if not (folder / name).exists():
        wanted = ["--no-deps", "--no-binary", "pyopencl", name.replace("-", "==")]
        subprocess.run([sys.executable, "-m", "pip", "download", *wanted], cwd=folder, check=True)
        with tarfile.open(folder / f"{name}.tar.gz") as archive:
            archive.extractall(folder, filter="data")
    return by_pytest(execute, folder / name / "test")


def dpctl(execute, folder):
    return by_pytest(execute, folder, "--pyargs", "dpctl")


def piglit(execute, folder):
    if not (folder / "usr").exists():
        subprocess.run(["apt-get", "download", "piglit"], cwd=folder, check=True)
        subprocess.run(["dpkg", "-x", *folder.glob("piglit_*.deb"), folder], check=True)
    (home,) = folder.glob("usr/lib/*/piglit")
    # It takes OpenCL 3.0 for 2.0, whose features are optional now. One test is of the loader, and
    # the toolchain's is old enough for it.
    loader = toolchains.install("python", toolchains.default_folder()) / "lib"
    variables, outcomes = ["PIGLIT_CL_VERSION=1.2", f"LD_LIBRARY_PATH={home}/lib:{loader}"], {}
    for test in sorted([*home.glob("bin/cl-api-*"), *home.glob("bin/cl-custom-*")]):
        command = [*execute, "env", *variables, "timeout", str(_SECONDS), test]
        out = subprocess.run(command, env=environment(), capture_output=True, text=True).stdout
        result = re.search(r'PIGLIT: \{"result": "(\w+)"', out)
        outcomes[test.name] = result[1] if result else "crash"
    return outcomes


SUITES = {suite.__name__: suite for suite in (pyopencl, dpctl, piglit)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(SUITES)}")
    chosen, options = parser.parse_known_args()
    execute = [sys.executable, "-m", "kernq", "exec", *(options or ["--local"]), "--"]
    lines, good = [], True
    for name in chosen.names or SUITES:
        (folder := FOLDER / name).mkdir(parents=True, exist_ok=True)
        outcomes = SUITES[name](execute, folder)
        counts = Counter(outcomes.values())
        share = counts["pass"] / max(1, counts.total() - counts["skip"])
        good &= share >= LEAST_SHARE and not counts["crash"]
        lines.append(f"{name}: {dict(counts)}, so {share:.1%} of those that ran pass")
        lines += [
            f"  {how}: {test}" for test, how in outcomes.items() if how not in ("pass", "skip")
        ]
    print(*lines, sep="\n")
    return not good


if __name__ == "__main__":
    sys.exit(main())
