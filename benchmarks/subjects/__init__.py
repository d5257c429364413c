"""One module a subject. Each has `measure(bench)`, which records rows as they come."""

OVERHEAD = ("launches", "small_jobs", "arrays", "slow_link", "neighbours")
"""Those that time the way to the device and back. `overhead` stands for them all."""

NAMES = (
    "long_kernels",
    "long_groups",
    *OVERHEAD,
    "sharing",
    "checkpoints",
    "startup",
    "python_kernels",
    "transfers",
    "tiles",
    "spread",
    "addresses",
    "programs",
)

# The rows that the page leads with, by how their work and their peer begin.
HEADLINES = {
    "A kernel of a second, sliced": ("Stencil", ""),
    "One wave of long groups, paused": ("A grid-stride loop", ""),
    "The cost of `checked=True`": ("Memory-bound, checked", ""),
    "10,000 queued launches over TCP": ("10,000 queued launches and one wait, over TCP", "a loop"),
    "A 4 KiB job on the same host": ("A small job on the same host", ""),
    "A 4 KiB job over TCP": ("A small job over TCP", "an echo"),
    "4 KiB jobs from eight clients": ("Small jobs from 8", ""),
    "Five launches and a read, 40 ms away": ("A round of conjugate gradients", ""),
    "1 GiB up and down on the same host": ("1 GiB up and down, same host", "Arrow"),
    "1 GiB up and down over TCP": ("1 GiB up and down, over TCP", "a bare"),
    "A 4 KiB job beside long kernels, p99": ("A small job beside long kernels, p99, kernq", ""),
    "A user's share, at weights 1 and 3": ("Weights 1 and 3, 1 of 1000 ms", ""),
    "A new process to its first result": ("A new process", "a new process on"),
}
