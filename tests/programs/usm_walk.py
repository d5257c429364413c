"""A seeded walk through USM's commands on dpctl, beside NumPy. It knows nothing of kernq."""

import ctypes
import sys
from types import SimpleNamespace

import dpctl
import dpctl.memory as usm
import dpctl.program
import numpy as np

SOURCE = """
kernel void mix(global uint *to, global const uint *from, uint n) {
    to[get_global_id(0)] = 3 * to[get_global_id(0)] + from[get_global_id(0)] + n;
}
kernel void mix_stored(global uint *global *pair, uint n) {
    pair[0][get_global_id(0)] = 3 * pair[0][get_global_id(0)] + pair[1][get_global_id(0)] + n;
}
"""
KINDS = (usm.MemoryUSMShared, usm.MemoryUSMHost, usm.MemoryUSMDevice)

queue = dpctl.SyclQueue(property="in_order")
program = dpctl.program.create_program_from_source(queue, SOURCE)
mix, mix_stored = map(program.get_sycl_kernel, ("mix", "mix_stored"))
random = np.random.default_rng(int(sys.argv[1]))


def address_of(memory):
    return memory.__sycl_usm_array_interface__["data"][0]


class Array:
    def __init__(self):
        self.expected = random.integers(1 << 32, size=random.choice([16, 700, 5000]), dtype="u4")
        self.memory = KINDS[random.integers(3)](self.expected.nbytes, queue=queue)
        self.on_host = not isinstance(self.memory, usm.MemoryUSMDevice)
        self.busy = False
        if self.on_host:
            self.view()[:] = self.expected
        else:
            self.memory.copy_from_host(self.expected.view("u1"))

    def view(self):
        return np.frombuffer(self.memory, "u4")

    def part(self, count):
        """Choose so many numbers for a command. Return their memory, and what they should be."""
        start, self.busy = int(random.integers(len(self.expected) - count + 1)), True
        place = {"data": (address_of(self.memory) + 4 * start, True), "shape": (4 * count,)}
        interface = self.memory.__sycl_usm_array_interface__ | place
        holder = SimpleNamespace(__sycl_usm_array_interface__=interface, whole=self.memory)
        return type(self.memory)(holder), self.expected[start : start + count]


def command(first, second, in_flight):
    count = min(int(random.choice([16, 512, 4096])), len(first.expected), len(second.expected))
    (to, result), (source, given) = first.part(count), second.part(count)
    in_flight += [to, source]
    if (how := random.integers(3)) == 0:
        queue.memcpy_async(to, source, 4 * count)
        result[:] = given
        return
    kernel, pointers = mix, [to, source]
    if how == 1:
        in_flight.append(pair := usm.MemoryUSMShared(16, queue=queue))
        np.frombuffer(pair, "u8")[:] = address_of(to), address_of(source)
        kernel, pointers = mix_stored, [pair]
    for n in random.integers(1 << 32, size=random.integers(1, 4), dtype="u4"):
        queue.submit_async(kernel, [*pointers, ctypes.c_uint(int(n))], [count])
        result[:] = 3 * result + given + n


arrays, in_flight = [Array() for _ in range(6)], []
for step in range(int(sys.argv[2])):
    index, other = random.choice(len(arrays), 2, replace=False)
    array, choice = arrays[index], random.random()
    if choice < 0.5:
        command(array, arrays[other], in_flight)
    elif choice < 0.6:
        queue.wait()
        in_flight.clear()
        for each in arrays:
            found = each.view() if each.on_host else each.memory.copy_to_host().view("u4")
            assert (found == each.expected).all(), f"step {step}"
            each.busy = False
    elif choice < 0.65 and not array.busy:
        arrays[index] = Array()
    elif array.on_host and not array.busy:
        place = random.integers(len(array.expected), size=3)
        array.view()[place] = array.expected[place] = step
queue.wait()
print("right")
