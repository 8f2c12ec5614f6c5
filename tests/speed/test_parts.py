import pytest

from fitcheck import BadInputError
from fitcheck.speed.parts import parse_ram_gb_s


@pytest.mark.parametrize(
    ("typed", "channels"),
    [
        ("DDR3-1600, four channels", 4),
        ("eight-channel DDR3 1600MHz ECC RDIMM", 8),
        ("DDR3-1600 \N{MULTIPLICATION SIGN} 6", 6),
        ("64 GB of DDR3-1600 CL11 (one channel)", 1),
        ("LPDDR3-1600, 4ch", 4),
    ],
)
def test_channels_in_words(typed, channels):
    assert parse_ram_gb_s(typed) == pytest.approx(12.8 * channels)


@pytest.mark.parametrize(
    ("typed", "rest"),
    [
        ("DDR3-1600, many channels", "many channels"),
        ("DDR4-3200 quad", "quad"),
        ("DDR4-3200, 8 channels, two sockets", "two sockets"),
        ("DDR5-6000 or 5600", "or 5600"),
    ],
)
def test_words_that_are_not_understood_are_named(typed, rest):
    with pytest.raises(BadInputError, match=f"'{rest}' is not understood"):
        parse_ram_gb_s(typed)
