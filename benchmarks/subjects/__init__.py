"""One module a subject. Each has `measure(bench)`, which records rows as they come."""

NAMES = (
    "long_kernels",
    "small_jobs",
    "steps",
    "sharing",
    "startup",
    "python_kernels",
    "transfers",
    "tiles",
    "addresses",
)
