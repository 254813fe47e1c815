import pytest

from dbdn_cli.utils import devices


@pytest.mark.parametrize(
    ("files", "expected_count"),
    [
        ({"cpu.max": "max 100000"}, 8),
        ({"cpu.max": "150000 100000"}, 2),
        ({"a/cpu.max": "300000 100000", "a/b/cpu.max": "max 100000"}, 3),
        ({"cpu/cpu.cfs_quota_us": "100000", "cpu/cpu.cfs_period_us": "100000"}, 1),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 8),
    ],
)
def test_get_usable_cpu_count_with_cgroup_quota_is_limited(
    files, expected_count, tmp_path, monkeypatch
):
    monkeypatch.setattr("os.process_cpu_count", lambda: 8)
    for name, text in (files | {"membership": "0::/a/b\n"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert devices.get_usable_cpu_count(tmp_path, tmp_path / "membership") == expected_count
