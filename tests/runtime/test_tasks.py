import pytest

from picker.runtime import tasks


@pytest.mark.parametrize("seconds", [0.01, 0.025, 0.05, 0.13, 2.0])
@pytest.mark.parametrize("now", [100.001, 100.024, 100.026, 100.049])
def test_a_wait_ends_on_the_grid_and_is_about_as_long_as_asked(monkeypatch, seconds, now):
    monkeypatch.setattr(tasks.time, "monotonic", lambda: now)
    delay_s, step_s = tasks.grid_delay_s(seconds), min(seconds, 0.05)
    assert abs(delay_s - seconds) <= step_s / 2 + 1e-9
    assert (now + delay_s) / step_s == pytest.approx(round((now + delay_s) / step_s), abs=1e-6)
