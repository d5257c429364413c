"""On a daemon's PYTHONPATH, this makes its kernels pause in every loop, short ones too.

Of every two launches, one pauses at every chance and one at random.
"""

import itertools
import random

from kernqd.compiler.ir import flow
from kernqd.core.scheduling.resuming import PausingSlicer

flow.SHORT_LOOP = 0
_launches, _chance = itertools.count(), random.Random(1)
_begin, _take = PausingSlicer.__init__, PausingSlicer.take


def begin(slicer, *arguments, **options):
    _begin(slicer, *arguments, **options)
    slicer.most_fuel = 500 if next(_launches) % 2 else 1


def take(slicer):
    return _take(slicer)._replace(fuel=_chance.randint(1, slicer.most_fuel))


PausingSlicer.__init__, PausingSlicer.take = begin, take
