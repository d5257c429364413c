"""Run a soak, and print its figures as JSON. The status is 1 if it found a fault."""

import argparse
import json
import sys
from dataclasses import fields

from tests.soak.driver import soak
from tests.soak.plan import Plan

parser = argparse.ArgumentParser(
    "python -m tests.soak",
    description=__doc__,
    formatter_class=argparse.ArgumentDefaultsHelpFormatter,
)
for option in fields(Plan):
    flag = "--" + option.name.replace("_", "-")
    parser.add_argument(flag, type=option.type, default=option.default, **option.metadata)
figures = soak(Plan(**vars(parser.parse_args())))
print(json.dumps(figures, indent=1))
sys.exit(bool(figures["faults"]))
