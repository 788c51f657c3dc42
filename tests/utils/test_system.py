from math import inf

import pytest

from agent.utils.system import get_available_memory

HOST_FILES = {"proc/meminfo": "MemTotal:   16 kB\nMemFree:  1 kB\nMemAvailable:    8 kB\n"}
CGROUP_FILES = HOST_FILES | {"sys/fs/cgroup/memory.stat": "anon 1000\nfile 3000\nanon_thp 0\n"}


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, inf),
        (HOST_FILES, 8192),
        (CGROUP_FILES | {"sys/fs/cgroup/memory.max": "max\n"}, 8192),
        (CGROUP_FILES | {"sys/fs/cgroup/memory.max": "50000\n"}, 8192),
        (CGROUP_FILES | {"sys/fs/cgroup/memory.max": "5000\n"}, 4000),
    ],
)
def test_available_memory_is_within_the_host_and_the_container(tmp_path, files, expected):
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content)
    assert get_available_memory(tmp_path) == expected
