"""A buffer's views, shapes, items and assignments, beside NumPy's."""

import copy

import numpy as np
import pytest

import kernq
from tests.support import portable
from tests.support.daemon import failure

PAIR = np.dtype([("a", "i2"), ("b", "u2")])


@pytest.mark.parametrize(
    "change",
    [
        lambda a: a.view(np.uint32),
        lambda a: a.view("u1"),
        lambda a: a.view("f8"),
        lambda a: a.view(PAIR),
        lambda a: a.view(("i2", 2)),
        lambda a: a[1:3].view("u2")[1],
        lambda a: a.reshape(-1),
        lambda a: a.reshape(2, -1, 3)[1],
        lambda a: a[2].reshape((3, 2))[1:].view("u1"),
        lambda a: a[0][2].view("u4").reshape(1, 1),
    ],
)
def test_a_view_is_numpys_and_shares_its_memory(gpu, change):
    host = np.arange(24, dtype=np.int32).reshape(4, 6)
    buffer = gpu.to_device(host)
    view, right = change(buffer), change(host)
    assert (view.shape, view.dtype) == (right.shape, right.dtype)
    np.testing.assert_array_equal(view.read(), right)
    view.write(np.ones_like(right))
    np.testing.assert_array_equal(view.read(), np.ones_like(right))
    assert not np.array_equal(buffer.read(), host)


def test_one_buffer_goes_to_a_kernel_as_two_types(gpu):
    source = "KERNEL k(GLOBAL int *a, GLOBAL uchar *b) { a[0] = -1; b[5] = 2; }"
    kernel, buffer = portable.compile(gpu, source)["k"], gpu.zeros(2, np.int32)
    kernel.run(buffer, buffer.view(np.uint8), global_size=1, checked=True)
    assert buffer.read().tolist() == [-1, 512]
    assert (buffer[1].item(), buffer.view("u4")[:1].item()) == (512, 2**32 - 1)
    buffer.view("u1").reshape(2, 4).free()
    failure("NOT_FOUND", buffer.read)


@pytest.mark.parametrize(
    ("rows", "values"),
    [
        (1, 5),
        (-1, [1, 2, 3]),
        (slice(1, 3), np.arange(3)),
        (slice(None), np.arange(4, dtype="f4")[:, None]),
        (slice(2, 2), 1),
        (0, np.int8(-3)),
        (0, np.ones((1, 1, 3), "u1")),
        (slice(0, 2), slice(2, 4)),
        (slice(0, 3), slice(1, 4)),
    ],
)
def test_assignment_is_numpys(gpu, rows, values):
    host = np.arange(12, dtype=np.int32).reshape(4, 3)
    buffer = gpu.to_device(host)
    for array in (host, buffer):
        array[rows] = array[values] if isinstance(values, slice) else values
    np.testing.assert_array_equal(buffer.read(), host)


@pytest.mark.parametrize(
    "wrong",
    [
        lambda b: b.view("f8"),
        lambda b: b.view(">i4"),
        lambda b: b.view("no type"),
        lambda b: b.view("u1").reshape(-1)[1:5].view("i4"),
        lambda b: b.reshape(5),
        lambda b: b.reshape(-1, -1),
        lambda b: b.item(),
        lambda b: b.read(np.ndarray((4, 3), "i4", bytearray(48), strides=(0, 4))),
        lambda b: b.__setitem__(0, 0.5),
        lambda b: b.__setitem__(0, np.full(3, 1 << 40)),
        lambda b: b.__setitem__(0, np.ones(3, complex) * 1j),
        lambda b: b.__setitem__(0, [1, 2]),
        lambda b: b.__setitem__(0, np.ones((2, 3), "i4")),
        lambda b: b.__setitem__(4, 1),
        lambda b: b.__setitem__(slice(None, None, 2), 1),
    ],
)
def test_what_would_change_a_value_or_cannot_fit_is_refused(gpu, wrong):
    buffer = gpu.zeros((4, 3), np.int32)
    failure("INVALID_ARGUMENT", wrong, buffer)
    assert not buffer.read().any()


def test_habits_from_numpy_work_or_warn(gpu):
    flag = gpu.zeros(1, np.int32)
    for habit in (bool, lambda b: bool(b[0]), lambda b: b[0] == 0, lambda b: b != 0.0):
        with pytest.warns(RuntimeWarning, match=r"buffer\.item\(\)"):
            habit(flag)
    twin = copy.copy(flag)
    twin.fill(1)
    assert (flag.item(), twin.item()) == (0, 1)
    assert [None, twin, flag].index(flag) == len({flag, twin}) == 2
    assert (flag == np.zeros(1)).tolist() == [True]
    assert gpu.zeros(2, np.int32)


@pytest.mark.parametrize("shared_memory", [True, False])
@pytest.mark.parametrize(("count", "length"), [(1000, 1024), (9000, 1000), (30, 1)])
def test_many_arrays_travel_together_each_its_own_way(daemon, shared_memory, count, length):
    source = """KERNEL k(GLOBAL int *GLOBAL *a, GLOBAL int *GLOBAL *b, GLOBAL int *GLOBAL *c) {
        size_t i = get_global_id(0), row = get_global_id(1);
        c[row][i] += a[row][i]++ + b[row][i]++;
    }"""
    kernel = portable.compile(daemon.connect(shared_memory=shared_memory), source)["k"]
    a, b, c = np.random.default_rng(0).integers(0, 99, (3, count, length), np.int32)
    strided, before = np.repeat(b, 2, axis=1)[:, ::2], a.copy()
    kernel.run(kernq.In(list(a)), list(strided), kernq.Out(list(c)), global_size=(length, count))
    np.testing.assert_array_equal([a, strided, c], [before, b + 1, before + b])


def test_no_field_of_a_record_is_changed_to_fit(gpu):
    record = np.dtype([("a", "i2"), ("b", "f4"), ("c", "u1", 2), ("d", [("e", "i1")])])
    wider = np.dtype([("w", "i4"), ("x", "f8"), ("y", "i8", 2), ("z", [("e", "i4")])])
    buffer, good = gpu.zeros(2, record), (-3, 0.1, [1, 2], (4,))
    for field, misfit in [(0, 1.5), (0, 70_000), (2, [1, -1]), (3, (300,))]:
        wrong = (*good[:field], misfit, *good[field + 1 :])
        for value in [wrong] + [np.array([wrong], wider)] * (misfit != 1.5):
            failure("INVALID_ARGUMENT", buffer.__setitem__, slice(0, 1), value)
    buffer[0], buffer[1:] = good, np.array([good], wider)
    np.testing.assert_array_equal(buffer.read(), np.array([good] * 2, record))
    buffer.fill(0)
    np.testing.assert_array_equal(buffer.read(), np.zeros(2, record))
