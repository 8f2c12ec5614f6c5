import pytest

from fitcheck.engine.results import Read
from fitcheck.speed.model import host_seconds
from fitcheck.speed.profile import load_profile
from tests.flow import FIXTURES


@pytest.mark.parametrize(
    ("read", "uncached_share", "seconds"),
    [
        (Read("CPU", "weights", "q4_K", 0, 9 * 10**9, 32e9), 0, 0.7332),
        (Read("CPU", "kv", "f16", 1000, 10**9, 4e9), 0, 0.3291),
        (Read("CPU", "kv", "f16", 1000, 10**9, 4e9), 1, 4.503),
    ],
)
def test_a_profile_of_version_0_1_gives_the_times_that_it_gave(read, uncached_share, seconds):
    hardware = load_profile(FIXTURES / "profile_format_1.json").hardware
    assert host_seconds(read, hardware, uncached_share) == pytest.approx(seconds, rel=0.001)
