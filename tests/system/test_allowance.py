"""The process's share of a host, read from trees laid out as the kernel's cgroup documentation has them."""

import os

import pytest
from helpers import tiny, train

from acmekit.launch import placement
from acmekit.system import allowance

MIB = 2**20


@pytest.fixture(autouse=True)
def large_host(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(64)))
    for name in [name for name in os.environ if name.startswith("SLURM_")]:
        monkeypatch.delenv(name)


def lay_out(root, membership, files):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()} | {"proc/self/cgroup": membership}
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")
    return root


@pytest.mark.parametrize(
    ("membership", "files", "cores"),
    [
        ("0::/", {"cpu.max": "max 100000"}, 64),
        ("0::/", {"cpu.max": "250000 100000"}, 3),
        ("0::/job/step", {"job/cpu.max": "400000 100000", "job/step/cpu.max": "max 100000"}, 4),
        ("3:cpu,cpuacct:/docker/1", {"cpu/cpu.cfs_quota_us": 50_000, "cpu/cpu.cfs_period_us": 100_000}, 1),
        ("3:cpu,cpuacct:/", {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100_000}, 64),
    ],
)
def test_a_quota_of_the_group_or_of_one_above_it_limits_the_cores(tmp_path, membership, files, cores):
    assert allowance.cores(lay_out(tmp_path, membership, files)) == cores


@pytest.mark.parametrize(
    ("membership", "limit", "use", "statistics", "cached"),
    [
        ("0::/job", "job/memory.max", "job/memory.current", "job/memory.stat", "inactive_file"),
        (
            "5:memory:/job",
            "memory/job/memory.limit_in_bytes",
            "memory/job/memory.usage_in_bytes",
            "memory/job/memory.stat",
            "total_inactive_file",
        ),
    ],
)
def test_a_group_has_its_limit_less_what_it_cannot_free(tmp_path, membership, limit, use, statistics, cached):
    files = {limit: 50 * MIB, use: 30 * MIB, statistics: f"anon 1\n{cached} {10 * MIB}"}
    assert allowance.available_memory(lay_out(tmp_path, membership, files)) == 30 * MIB


def test_slurms_grant_holds_where_the_kernel_does_not_enforce_it(tmp_path, monkeypatch):
    monkeypatch.setenv("SLURM_CPUS_PER_TASK", "1")
    monkeypatch.setenv("SLURM_MEM_PER_CPU", "10")
    monkeypatch.delenv("NPROC")
    assert allowance.cores(tmp_path) == 1 and allowance.available_memory(tmp_path) <= 10 * MIB
    assert placement.node_environment("learner", local_actors=0)["NPROC"] == "1"


def test_a_run_warns_of_a_table_that_fits_the_host_but_not_the_job(tmp_path, monkeypatch):
    monkeypatch.setenv("SLURM_MEM_PER_NODE", "1")
    train(tiny(steps=1), tmp_path, replay="memory", eval_episodes=0)
    assert "when full, replay needs" in (tmp_path / "logs/run.log").read_text()
