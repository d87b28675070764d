import pytest

from stoker.interrupts import Bell


@pytest.mark.parametrize("timeout", [0, 1e-6])
def test_rings_are_kept_as_one_and_a_short_wait_after_them_ends(timeout):
    for _ in range(500):  # with a time-out above 0, the hang that this looks for is a race
        bell = Bell()
        bell.ring()
        bell.ring()
        assert (bell.wait(timeout), bell.wait(timeout)) == (True, False)
