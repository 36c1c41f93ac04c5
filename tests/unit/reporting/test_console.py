from opsd.reporting.console import ProgressBar

METRICS = {"loss": 0.25, "kl/forward": 1.5, "kl/reverse": 2.5, "time/step": 30.0}


def test_a_terminal_gets_a_bar_with_loss_kl_and_time_left(monkeypatch, capsys):
    for name, value in {"TTY_COMPATIBLE": "1", "TERM": "xterm", "COLUMNS": "100"}.items():
        monkeypatch.setenv(name, value)
    bar = ProgressBar(steps=5)
    bar.update(1, METRICS)
    bar.close()
    shown = capsys.readouterr().out
    assert "━" in shown and "1/5" in shown and "loss 0.2500  KL fwd 1.5000 rev 2.5000  0:02:00 left" in shown
