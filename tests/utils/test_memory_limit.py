"""The memory limit, read from control groups as container runtimes and Slurm lay them out."""

import psutil
import pytest

from toughen.utils.memory import memory_limit

LAYOUTS = {
    "docker v2": ("0::/", {"memory.max": 5000}),
    "docker v1": ("5:cpu:/docker/a1\n4:memory:/docker/a1", {"memory/memory.limit_in_bytes": 5000}),
    "slurm v2": ("0::/slurm/job/step", {"slurm/job/step/memory.max": "max", "slurm/job/memory.max": 5000}),
    "slurm v1": (
        "3:cpuset,memory:/slurm/job\n0::/",
        {"memory/memory.limit_in_bytes": 2**63 - 4096, "memory/slurm/job/memory.limit_in_bytes": 5000},
    ),
}


def write_groups(root, membership, limits):
    files = {"proc/self/cgroup": membership} | {f"sys/fs/cgroup/{name}": value for name, value in limits.items()}
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{content}\n")


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_control_group_limits_the_memory(tmp_path, layout):
    write_groups(tmp_path, *LAYOUTS[layout])
    assert memory_limit(tmp_path) == 5000


def test_without_a_limit_all_memory_may_be_used(tmp_path):
    assert memory_limit(tmp_path) == psutil.virtual_memory().total
    write_groups(tmp_path, "0::/", {"memory.max": "max"})
    assert memory_limit(tmp_path) == psutil.virtual_memory().total
