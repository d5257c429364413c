"""kernq beside its peers. Run `python -m benchmarks --help` from the checkout."""

import os

# Once dpctl is loaded, subprocess really forks, and gRPC's handlers then crash some children.
os.environ["GRPC_ENABLE_FORK_SUPPORT"] = "0"
