"""The command line, run as a subprocess on logs in every supported format."""

import gzip
import json
import random
import stat
import statistics

import pytest
from cryptography.hazmat.primitives import serialization
from sample_logs import RENDERERS, create_logger, wrap_in_docker_json
from support import create_failing_function, parse_json_lines, run_cli, run_python

from shadowflow import NoopEncryptionService, PublicKeyEncryptionService, ShadowFlow
from shadowflow._runtime.job import Job


def generate_sample_log(renderer="json", name="check out", **options):
    """Log 2 matches, 2 mismatches, 1 error and 1 drop."""
    lines = []
    logger = create_logger(lines, renderer)
    flow = ShadowFlow(name, 100, logger=logger, milestone="4", max_concurrent=1, **options)
    result = {"items": [{"unit-price": 1}] * 2, "ann@example.com": 0}
    mismatches = [{**result, "items": [{"unit-price": n}, {"unit-price": 7 - n}]} for n in (1, 6)]
    for candidate in (
        lambda: result,
        lambda: result,
        lambda: mismatches[0],
        lambda: mismatches[1] | {"ann@example.com": 1},
    ):
        flow.compare(lambda: result, candidate)
        flow.wait()
    flow.compare(lambda: result, create_failing_function(KeyError("hunter2")))
    flow.wait()
    flow._get_scheduler().drop(Job(), "cpu")
    flow.wait()
    return lines


def run_report(*args, **options):
    process = run_cli("report", "--json", *args, **options)
    assert process.returncode == 0, process.stderr
    return json.loads(process.stdout)


def assert_sample_report(report):
    [flow] = report["flows"]
    assert (flow["flow"], flow["milestone"], flow["comparisons"]) == ("check out", "4", 5)
    assert {k: n for k, n in flow["outcomes"].items() if n} == {
        "match": 2,
        "mismatch": 2,
        "error": 1,
    }
    assert (flow["dropped"], flow["diff_rate"]) == (1, 0.6)
    assert flow["diff_rate_interval"] == pytest.approx([0.2307, 0.8824], abs=1e-4)
    assert flow["paths"] == [
        {"path": '$.items[*]["unit-price"]', "count": 2},
        {"path": "$.*", "count": 1},
    ]
    assert [(error["type"], error["count"]) for error in flow["errors"]] == [("KeyError", 1)]
    assert sum(period["judged"] for period in flow["timeline"]) == 5
    assert flow["candidate_ms"]["p99"] is not None


def encode_lines(lines):
    return "".join(f"{line}\n" for line in lines).encode()


UNRELATED_LINES = [
    "GET / 200",
    '{"event": "other"}',
    '{"msg": "grep shadowflow.comparison"}',
    "{",
    "[1]",
    "",
]
FORMATS = {
    "plain": encode_lines,
    "gzip": lambda lines: (
        gzip.compress(encode_lines(lines[:2])) + gzip.compress(encode_lines(lines[2:]))
    ),
    "windows": lambda lines: b"\xef\xbb\xbf" + "\r\n".join(lines).encode(),
    "stray_bytes": lambda lines: (
        b"\xff\x00\x80\n" + encode_lines(lines).replace(b"\n", b"\n\x00\xfe ")
    ),
    "interleaved": lambda lines: encode_lines(
        x for line in lines for x in (line, *UNRELATED_LINES)
    ),
    "syslog": lambda lines: encode_lines(f"Mar  9 06:00:00 web app[7]: {{pid}} {x}" for x in lines),
    "logging": lambda lines: encode_lines(f"INFO:shadowflow:{line}" for line in lines),
    "docker": lambda lines: encode_lines(map(wrap_in_docker_json, lines)),
}


@pytest.mark.parametrize(
    ("renderer", "log_format"),
    [
        (renderer, log_format)
        for renderer in RENDERERS
        for log_format in FORMATS
        if renderer in ("json", "console") or log_format in ("plain", "docker")
    ],
)
def test_every_log_format_gives_same_report(renderer, log_format):
    report = run_report(stdin=FORMATS[log_format](generate_sample_log(renderer)))
    assert_sample_report(report)
    assert report["unparsed_lines"] == 0


@pytest.mark.parametrize("renderer", ["json", "console", "key_value"])
def test_line_truncated_before_outcome_is_reported_as_unparsed(tmp_path, renderer):
    lines = generate_sample_log(renderer)
    (tmp_path / "a.log").write_bytes(encode_lines(lines[:3]))
    (tmp_path / "b.log.gz").write_bytes(
        gzip.compress(encode_lines(lines[3:]) + lines[0][: lines[0].index("outcome")].encode())
    )
    process = run_cli("report", "--json", "a.log", "b.log.gz", cwd=tmp_path)
    assert_sample_report(json.loads(process.stdout))
    assert json.loads(process.stdout)["unparsed_lines"] == 1
    assert "b.log.gz:4" in process.stderr


@pytest.mark.parametrize("convert", [float, str])
def test_numbers_converted_to_float_or_str_are_parsed(convert):
    events = [
        json.loads(line, parse_int=convert, parse_float=convert) for line in generate_sample_log()
    ]
    assert_sample_report(run_report(stdin=encode_lines(map(json.dumps, events))))
    assert_sample_report(run_report(stdin=json.dumps(events).encode()))
    assert_sample_report(
        run_report(
            stdin=json.dumps({"events": [{"message": x} for x in generate_sample_log()]}).encode()
        )
    )


def test_line_appended_to_truncated_line_is_parsed():
    lines = generate_sample_log()
    report = run_report(stdin=lines[0][:70].encode() + encode_lines(lines))
    assert_sample_report(report)
    assert report["unparsed_lines"] == 1


def test_quantile_accuracy_and_timeline_limit():
    rng = random.Random(1)
    durations = [round(rng.lognormvariate(1, 1), 3) for _ in range(60_000)]
    event = json.loads(generate_sample_log()[0])
    lines = (
        json.dumps(event | {"current_ms": t, "timestamp": 1.9e9 + 60 * n})
        for n, t in enumerate(durations)
    )
    [flow] = run_report(stdin=encode_lines(lines))["flows"]
    exact = statistics.quantiles(durations, n=100)
    assert list(flow["current_ms"].values()) == pytest.approx(
        [exact[n] for n in (49, 94, 98)], rel=0.01
    )
    assert len(flow["timeline"]) < 240
    assert sum(period["judged"] for period in flow["timeline"]) == 60_000


@pytest.fixture(scope="module")
def key_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("keys")
    for name in ("old", "new"):
        assert run_cli("keygen", name, cwd=directory).returncode == 0
    return directory


def generate_encrypted_log(key_directory, name, renderer="json"):
    return generate_sample_log(
        renderer, encryption=PublicKeyEncryptionService(key_directory / f"{name}.pub.pem")
    )


def test_keygen_sets_file_mode_and_never_overwrites(key_directory, tmp_path):
    assert stat.S_IMODE((key_directory / "old.pem").stat().st_mode) == 0o600
    (tmp_path / "k.pub.pem").write_text("mine")
    assert run_cli("keygen", "k", cwd=tmp_path).returncode == 2
    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [("k.pub.pem", "mine")]


def test_report_reads_paths_from_payloads_without_content(key_directory, tmp_path):
    log, key = encode_lines(generate_encrypted_log(key_directory, "old")), key_directory / "old.pem"
    assert run_report(stdin=log)["flows"][0]["paths"] == []
    assert_sample_report(run_report("--key", key, stdin=log))
    output = run_cli("report", "--key", key, "--html", tmp_path / "r.html", stdin=log).stdout
    for text in output, (tmp_path / "r.html").read_text():
        assert "60.00%" in text
        assert "unit-price" in text
        assert "ann@" not in text
        assert "hunter2" not in text


def test_decrypt_with_rotated_and_missing_keys(key_directory):
    log = encode_lines(
        generate_encrypted_log(key_directory, "old")
        + generate_encrypted_log(key_directory, "new", "colors")
    )
    both_keys = run_cli(
        "decrypt", "--json", "--key", "old.pem", "--key", "new.pem", stdin=log, cwd=key_directory
    )
    assert both_keys.returncode == 0
    assert [(r["line"], r["flow"]) for r in parse_json_lines(both_keys.stdout)] == [
        (n, "check out") for n in (3, 4, 5, 9, 10, 11)
    ]
    one_key = run_cli("decrypt", "--key", "new.pem", stdin=log, cwd=key_directory)
    fingerprint = PublicKeyEncryptionService(key_directory / "old.pub.pem").key_fingerprint
    assert one_key.returncode == 2
    assert f"line 3: no key was given with the fingerprint {fingerprint}" in one_key.stderr
    assert '$.items[1]["unit-price"]  changed\n    current:   1\n    candidate: 6' in one_key.stdout
    assert "KeyError: 'hunter2'" in one_key.stdout


def test_decrypt_finds_tokens_in_any_text(key_directory):
    logs = (
        generate_encrypted_log(key_directory, "old"),
        generate_sample_log(encryption=NoopEncryptionService()),
    )
    a, b = (json.loads(lines[2])["encrypted_values"] for lines in logs)
    text = f"see {a}. Also ({b}), not eyJhbGciOiJIUzI1NiJ9.e30.abc\nand {a[:-30]}".encode()
    process = run_cli("decrypt", "--json", "--key", key_directory / "old.pem", stdin=text)
    assert len(parse_json_lines(process.stdout)) == 2
    [error_line] = process.stderr.splitlines()
    assert "line 2" in error_line


def test_key_with_passphrase(key_directory, tmp_path):
    key = serialization.load_pem_private_key((key_directory / "old.pem").read_bytes(), None)
    key_format = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8
    (tmp_path / "k.pem").write_bytes(
        key.private_bytes(*key_format, serialization.BestAvailableEncryption(b"open"))
    )
    log = encode_lines(generate_encrypted_log(key_directory, "old"))
    for passphrase, expected in [
        ("open", "unit-price"),
        ("shut", "wrong"),
        ("", "needs a passphrase"),
    ]:
        env = {"SHADOWFLOW_KEY_PASSPHRASE": passphrase}
        process = run_cli("decrypt", "--key", tmp_path / "k.pem", stdin=log, env=env)
        assert expected in process.stdout + process.stderr


def test_logged_text_is_escaped(tmp_path):
    name = "<script>[red]\x1b[2J\u202e:smile:"
    log = encode_lines(generate_sample_log(name=name, encryption=NoopEncryptionService()))
    for args in (["decrypt"], ["report", "--html", tmp_path / "r.html"]):
        assert "<script>[red]\\x1b[2J\\u202e:smile:" in run_cli(*args, stdin=log).stdout
    page = (tmp_path / "r.html").read_text()
    assert "&lt;script&gt;" in page
    assert not any(part in page for part in ("<script", "\x1b", "src=", "href="))


@pytest.mark.parametrize(
    ("args", "stdin", "cause"),
    [
        ([], b"", "COMMAND"),
        (["report", "--nope"], b"", "--nope"),
        (["report", "gone.log"], b"", "gone.log: No such file"),
        (["report", "."], b"", "directory"),
        (["report"], b"other lines\n", "no comparisons"),
        (["report"], b"\x1f\x8b" + b"damaged" * 9, "gzip"),
        (["report", "--html", "old.pem", "--key", "old.pem"], b"", "overwrite"),
        (["decrypt"], b"other lines\n", "no encrypted values"),
        (["decrypt", "--key", "gone.pem"], b"", "gone.pem"),
        (["decrypt", "--key", "old.pub.pem"], b"", "public key"),
        (["keygen", "gone/k"], b"", "gone/k.pem"),
    ],
)
def test_usage_error_prints_one_line_and_exits_2(key_directory, args, stdin, cause):
    process = run_cli(*args, stdin=stdin, cwd=key_directory)
    [line] = process.stderr.splitlines()
    assert (process.returncode, process.stdout) == (2, "")
    assert cause in line


@pytest.mark.parametrize("lazy_imports", ["normal", "all"])
def test_only_report_requires_extra(tmp_path, lazy_imports):
    source = """
        import sys
        sys.modules.update(rich=None, jinja2=None, ddsketch=None)
        from shadowflow.cli import main
        assert main(["keygen", "k"]) == main(["decrypt", "log"]) == 0
        assert main(["report", "log"]) == 2
    """
    (tmp_path / "log").write_bytes(
        encode_lines(generate_sample_log(encryption=NoopEncryptionService()))
    )
    env = {"PYTHON_LAZY_IMPORTS": lazy_imports}
    [line] = run_python(source, cwd=tmp_path, env=env).stderr.splitlines()
    assert "shadowflow[report]" in line
