"""`python -m allcomm` on several hosts, with no MPI."""

import secrets

from hosts import make_hosts
from ranks import finish, launcher


def test_one_launcher_on_each_host_makes_one_world() -> None:
    code = """
import allcomm, test_collectives
world = allcomm.init()
assert world.size == 4 and world.node_count == 2
test_collectives.check_all(world, "f8", 1000, test_collectives.padded)
info = world.info()
assert "UCX" in info and "eth0" in info, info
"""
    token = secrets.token_hex()
    with make_hosts(2) as hosts:
        nodes = [*launcher(2), "--nodes", 2, "--address", f"{hosts.address(0)}:29400"]
        jobs = [
            hosts.start(host, [*nodes, "--node-rank", host, "-c", code], ALLCOMM_TOKEN=token)
            for host in range(2)
        ]
        for job in jobs:
            finish(job)
