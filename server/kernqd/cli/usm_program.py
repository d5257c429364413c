"""The program that `kernqd doctor --full` runs under `kernq exec`. It knows nothing of kernq.

A kernel follows a table in shared memory to rows in USM of each kind. This prints each row's sum.
"""

import dpctl
import dpctl.memory
import dpctl.program
import numpy as np

SOURCE = """
kernel void number(global int *global *rows) {
    rows[get_global_id(0) / 1024][get_global_id(0) % 1024] += get_global_id(0);
}
"""


def main() -> None:
    queue, usm = dpctl.SyclQueue(), dpctl.memory
    kinds = (usm.MemoryUSMDevice, usm.MemoryUSMShared, usm.MemoryUSMHost)
    rows = [kind(4096, queue=queue) for kind in kinds]
    for row in rows:
        row.copy_from_host(np.ones(1024, np.int32).view(np.uint8))
    table = usm.MemoryUSMShared(8 * len(rows), queue=queue)
    np.frombuffer(table, np.uint64)[:] = [r.__sycl_usm_array_interface__["data"][0] for r in rows]
    kernel = dpctl.program.create_program_from_source(queue, SOURCE).get_sycl_kernel("number")
    queue.submit(kernel, [table], [1024 * len(rows)]).wait()
    print(*(row.copy_to_host().view(np.int32).sum() for row in rows))


if __name__ == "__main__":
    main()
