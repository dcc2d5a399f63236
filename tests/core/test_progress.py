import time

from cryobench.core import progress


def test_a_log_hears_of_work_that_has_nothing_to_count(monkeypatch, capsys):
    monkeypatch.setattr(progress, "LONGEST_SILENCE_SECONDS", 0.05)
    said = ""
    with progress.display(), progress.progress_bar("ingest scene", 8) as advance:
        advance(2)
        for _ in range(3000):
            if "25%" in (said := said + capsys.readouterr().err):
                break
            time.sleep(0.01)
    assert "ingest scene: 25%, still at work" in said
