"""On a real backend, lending may differ by twice as much as two placements without it do."""

import statistics

from fitcheck.evidence.verify.lending_chats import divergences


def assert_close(lent, static, what):
    ours, theirs = statistics.mean(lent), statistics.mean(static)
    print(f"\n{what}: KL divergence {ours:.2e} with lending, {theirs:.2e} between placements")
    assert 0 < ours <= 2 * theirs


def assert_chats_close(lent, static, off):
    lent, static = (
        [value for pair in zip(replies, off, strict=True) for value in divergences(*pair)]
        for replies in (lent, static)
    )
    assert_close(lent, static, "chats")
