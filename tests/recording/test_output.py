"""A shadow's output, log records and interpreter settings do not reach the process."""

import contextlib
import io
import json
import logging
import random
import sys
import threading
import warnings

import pytest
import structlog
from support import run_cli, run_python

from shadowflow import NoopEncryptionService, in_shadow

logger = logging.getLogger("shop")


@pytest.mark.parametrize(
    ("candidate", "paths"),
    [
        (lambda: sys.stdout.writelines(["total", " 5\n"]), None),
        (lambda: in_shadow() and None, None),
        (lambda: print("total", 6), ["@.stdout"]),
        (lambda: None, ["@.stdout"]),
    ],
)
def test_printed_text_is_compared_and_appears_once(create_flow, capsys, candidate, paths):
    flow = create_flow()
    flow.compare(lambda: print("total", 5), candidate)
    assert (flow.line["diverged"], flow.line.get("paths")) == (bool(paths), paths)
    assert capsys.readouterr().out == "total 5\n"


def test_text_that_only_the_candidate_prints_is_a_difference(create_flow):
    flow, tolerant_flow = create_flow(), create_flow(ignore=["@.stdout"])
    for item in (flow, tolerant_flow):
        item.compare(lambda: 1, lambda: print("debug") or 1)
    assert (flow.outcomes, tolerant_flow.outcomes) == (["mismatch"], ["ignored"])


def test_log_output_on_stdout_is_not_compared(create_flow, capsys):
    def log_total():
        logger.warning("total")
        structlog.wrap_logger(structlog.PrintLogger(sys.stdout)).warning("total")

    logger.addHandler(handler := logging.StreamHandler(sys.stdout))
    flow = create_flow()
    flow.compare(log_total, log_total)
    outcomes = flow.outcomes
    logger.removeHandler(handler)
    assert (outcomes, capsys.readouterr().out.count("total")) == (["match"], 2)


def test_redirections_of_a_shadow_and_of_live_code_are_separate(create_flow, capsys):
    has_redirected, may_finish, has_printed = (threading.Event() for _ in range(3))

    def render_report():
        with contextlib.redirect_stdout(io.StringIO()) as buffer:
            if in_shadow():
                has_redirected.set()
                may_finish.wait(30)
            print("report")
        has_printed.set()
        return buffer.getvalue()

    flow, stdout = create_flow(), sys.stdout
    flow.compare(render_report, render_report)
    assert has_redirected.wait(30)
    print("live")
    with contextlib.redirect_stdout(io.StringIO()) as live_buffer:
        may_finish.set()
        assert flow.outcomes == ["match"]
    assert (live_buffer.getvalue(), capsys.readouterr().out) == ("", "live\n")
    assert sys.stdout is stdout


def leak_card():
    logger.error("declined %s", "4111")
    structlog.get_logger().error("declined", card="4112")
    print("4113", file=sys.stderr)
    warnings.warn("4114", stacklevel=1)
    (thread := threading.Thread(target=int, args=["4115x"])).start()
    thread.join()
    return 1


def test_log_records_go_only_to_the_payload(create_flow, capsys, caplog, recwarn, tmp_path):
    flow = create_flow(encryption=NoopEncryptionService())
    flow.compare(int, leak_card)
    assert flow.outcomes == ["mismatch"]
    assert (capsys.readouterr(), caplog.text, recwarn.list) == (("", ""), "", [])
    assert flow.payload["logs"][0] == "ERROR shop: declined 4111"
    lines = "\n".join(map(json.dumps, flow.lines))
    output = run_cli("decrypt", stdin=lines.encode()).stdout
    assert all(f"411{digit}" in output for digit in range(1, 6))


def test_forward_logs_restores_the_handlers(create_flow, capsys, caplog, recwarn):
    flow = create_flow(forward_logs=True)
    flow.compare(lambda: 1, leak_card)
    assert flow.outcomes == ["match"]
    output = capsys.readouterr()
    assert "4111" in caplog.text and "4112" in output.out and "4113" in output.err
    assert len(recwarn) == 1


def test_logging_configuration_is_skipped(create_flow):
    flow = create_flow()
    flow.compare(lambda: None, lambda: logger.setLevel(50) or logger.addHandler(logging.Handler()))
    assert (flow.outcomes, logger.level, logger.handlers) == (["match"], 0, [])


def test_failed_greenlet_prints_nothing():
    process = run_python("""
        import gevent, shadowflow
        flow = shadowflow.ShadowFlow("f", 100)
        flow.compare(int, lambda: gevent.spawn(int, "secret").join() or 0)
        assert flow.wait() and flow.stats.match == 1
    """)
    assert "secret" not in process.stderr


def test_warning_filters_are_private(create_flow):
    def parse_strictly():
        with warnings.catch_warnings(record=True, action="always") as records:
            warnings.warn("old format", stacklevel=1)
        with warnings.catch_warnings(action="error"), pytest.raises(UserWarning):
            warnings.warn("old format", stacklevel=1)
        if in_shadow():
            warnings.simplefilter("error")
        return [str(record.message) for record in records]

    flow, filters = create_flow(), warnings.filters.copy()
    assert flow.compare(parse_strictly, parse_strictly) == ["old format"]
    assert (flow.outcomes, warnings.filters) == (["match"], filters)


def test_random_generator_is_private(create_flow):
    def draw_seeded():
        random.seed(7)
        return random.random(), random.randrange(100), random.gauss(), random.choice("abc")

    flow, expected = create_flow(), draw_seeded()
    state = random.getstate()
    flow.compare(lambda: expected, lambda: (random.random(), draw_seeded(), random.seed(1))[1])
    assert (flow.outcomes, random.getstate()) == (["match"], state)


def test_random_functions_that_were_imported_first_are_private_too():
    run_python("""
        from random import getstate, random, seed
        import shadowflow
        flow, state = shadowflow.ShadowFlow("f", 100), getstate()
        flow.compare(lambda: 0.32383276483316237, lambda: seed(7) or random())
        assert flow.wait() and flow.stats.match == 1 and getstate() == state
    """)
