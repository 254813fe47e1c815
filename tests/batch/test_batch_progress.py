import pytest

from dbdn_cli.batch.progress import BatchProgress


def test_batch_progress_is_weighted_by_cost():
    updates = []
    progress = BatchProgress(4, lambda fraction, detail: updates.append((fraction, detail)))
    progress.finish_job(0)  # failed before its start
    progress.start_job(1, 10), progress.start_job(2, 90)
    progress.finish_job(1)
    assert updates[-1] == (pytest.approx(10 / 150), "2/4 files")
    progress.start_job(3, 100), progress.update_job(3, 0.5, "")
    assert updates[-1] == (pytest.approx(60 / 200), "2/4 files")
    progress.finish_job(2), progress.finish_job(3)
    assert updates[-1] == (pytest.approx(1), "4/4 files")
