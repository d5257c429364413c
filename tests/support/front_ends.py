"""Launches a front end's kernels on NumPy arrays as the daemon would, but with no daemon."""

import math

import numpy as np
import pytest

from kernq.errors import Error
from kernqd.compiler.languages import language_named
from kernqd.protocol.signature import Measure, Passing
from kernqd.protocol.source import ArgumentType, Instance, Source
from kernqd.worker.devices.interface import Grid, LocalMemory
from tests.support.conformance import Scratch
from tests.support.slices import Bench, boxes_of, fetch, run_boxes


def bench_for(language):
    bench = Bench.or_skip("sycl", language)
    try:
        language_named(language).version(bench.info)
    except Error as error:
        pytest.skip(error.message)
    return bench


def python_instance(bench, text, name, arguments, dimensions=1):
    """Compile a Python kernel for these arguments."""
    instance = Instance(name, name, tuple(map(_argument_type, arguments)), dimensions)
    source = Source("python", text.encode(), instances=(instance,))
    return language_named("python").translate(source, bench.info)


def _argument_type(argument):
    if isinstance(argument, np.ndarray):
        return ArgumentType(Passing.GLOBAL, argument.dtype.name, argument.ndim)
    if isinstance(argument, Scratch):
        return ArgumentType(Passing.LOCAL, np.dtype(argument.dtype).name, np.size(argument.count))
    return ArgumentType(Passing.VALUE, type(argument).__name__)


def launch(bench, translation, name, arguments, size, local=None, *, sliced=True, boxes=None):
    """Run a kernel, and fill in the arrays that it may write. Sizes have x first."""
    (signature,) = (each for each in translation.kernels if each.name == name)
    _, kernel = bench.load(translation, [name], sliced)
    given = iter(arguments)
    bound, results = [], []
    for parameter in signature.parameters:
        if derived := parameter.derived:
            bound.append(np.int64(_measure(arguments[derived.argument], derived)).tobytes())
        elif isinstance(argument := next(given), np.ndarray):
            bound.append(bench.upload(argument))
            results += [(argument, bound[-1])] * parameter.writable
        elif isinstance(argument, Scratch):
            bound.append(LocalMemory(_like_array(argument).nbytes))
        else:
            plain = {int: np.int64, float: np.float64}.get(type(argument), np.asarray)
            bound.append(plain(argument).tobytes())

    dimensions = len(size)
    size, local = ((*each, 1, 1, 1)[:3] for each in (size, local or ()))
    groups = tuple(math.ceil(n / width) for n, width in zip(size, local, strict=True))
    box = tuple(max(1, n // 3) for n in groups) if sliced else groups
    bound_launch = kernel.bind(bound, Grid(size, local, groups, dimensions))
    run_boxes(bound_launch, boxes or boxes_of(groups, box), None)
    for array, memory in results:
        array[...] = fetch(memory, *array.shape, dtype=array.dtype)


def check_case(bench, translation, case, sliced):
    size, local = case.global_size, case.local_size
    launch(bench, translation, case.kernel, case.arguments, size, local, sliced=sliced)
    case.check(case.arguments[case.output])


def _like_array(argument):
    return np.empty(argument.count, argument.dtype) if isinstance(argument, Scratch) else argument


def _measure(argument, derived):
    array = _like_array(argument)
    return {
        Measure.COUNT: array.size,
        Measure.ITEM_SIZE: array.itemsize,
        Measure.EXTENT: array.shape[derived.axis],
        Measure.BYTE_STRIDE: array.strides[derived.axis],
    }[derived.measure]
