"""Python runs this at the start of each of the tests' ranks, whichever launcher starts them."""

import os

# NCCL takes ranks on one GPU only if it thinks that they are on different hosts.
if "RANK" in os.environ:
    os.environ["NCCL_HOSTID"] = f"rank-{os.environ['RANK']}"
