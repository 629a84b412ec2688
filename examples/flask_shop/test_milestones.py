"""Each milestone of the rewrite has a maximum diff rate."""

from pricing import create_sample_carts, legacy_quote, quote_m1, quote_m2

from shadowflow import ShadowFlow
from shadowflow.testing import assert_diff_rate_below, run_suite


def test_m1_diverges_on_at_most_15_percent():
    flow = ShadowFlow("checkout-quote", 1, milestone="m1")
    assert_diff_rate_below(run_suite(flow, legacy_quote, quote_m1, create_sample_carts()), 0.15)


def test_m2_never_diverges():
    flow = ShadowFlow("checkout-quote", 1, milestone="m2")
    assert_diff_rate_below(run_suite(flow, legacy_quote, quote_m2, create_sample_carts()), 0)
