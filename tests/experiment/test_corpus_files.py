"""Writing and reading the files of a corpus."""

import base64
import os
import shutil
import signal
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
from cryptography.hazmat.primitives.asymmetric import rsa
from support import create_failing_function, run_python

from shadowflow import NoopEncryptionService
from shadowflow._experiment import corpus_files
from shadowflow._experiment.corpus_files import CorpusWriter, read_corpus

CREATE_WRITER = """
import os, resource, signal, sys
from pathlib import Path
from shadowflow import NoopEncryptionService
from shadowflow._experiment.corpus_files import CorpusWriter
writer = CorpusWriter(Path(sys.argv[1]), NoopEncryptionService(), 2**30)
"""


@pytest.fixture
def writer(tmp_path, encryption):
    return CorpusWriter(tmp_path / "corpus", encryption, 2**30)


@pytest.fixture
def read_numbers(tmp_path, private_key):
    def read():
        problems = []
        records = read_corpus(tmp_path, [private_key], problems.append)
        return sorted(record["number"] for record in records), problems

    return read


def write_numbers(writer, numbers):
    assert all(writer.write({"number": number}) for number in numbers)


def test_file_has_no_plaintext_and_one_token(tmp_path, encryption, private_key):
    tokens = []
    service = SimpleNamespace(encrypt=lambda text: tokens.append(text) or encryption.encrypt(text))
    writer = CorpusWriter(tmp_path, service, 2**30)
    records = [{"flow": "checkout", "inputs": "okonkwo \ud800é" * n} for n in (1, 10_000)]
    assert all(map(writer.write, records))
    [path] = tmp_path.iterdir()
    data = path.read_bytes()
    data += b"".join(map(base64.b64decode, data.splitlines()[1:]))
    assert not any(text in data for text in (b"checkout", b"okonkwo", b"inputs"))
    assert len(data) < 5000
    assert len(tokens) == 1
    assert list(read_corpus(tmp_path, [private_key], pytest.fail)) == records


def test_function_decrypts_for_custom_service(tmp_path):
    def reverse_text(text):
        return text[::-1]

    write_numbers(CorpusWriter(tmp_path, SimpleNamespace(encrypt=reverse_text), 2**30), [0])
    assert list(read_corpus(tmp_path, [reverse_text], pytest.fail)) == [{"number": 0}]


def test_threads_share_signature_limit(writer, read_numbers):
    def store_case(number):
        return writer.accepts(f"route {number % 3}") and writer.write({"number": number})

    with ThreadPoolExecutor(8) as pool:
        stored = [number for number, ok in enumerate(pool.map(store_case, range(300))) if ok]
    assert len(stored) == 60
    assert read_numbers() == (stored, [])


def test_failed_write_releases_signature(tmp_path, writer, read_numbers):
    (tmp_path / "corpus").touch()
    for _ in range(30):
        assert writer.accepts("route")
        assert not writer.write({"number": 0})
    (tmp_path / "corpus").unlink()
    write_numbers(writer, [1])
    assert read_numbers() == ([1], [])


@pytest.mark.parametrize("encrypt", [create_failing_function(OSError()), str.encode])
def test_failed_encryption_writes_nothing(tmp_path, encrypt):
    assert not CorpusWriter(tmp_path, SimpleNamespace(encrypt=encrypt), 2**30).write({})
    assert not list(tmp_path.iterdir())


def test_writers_share_max_bytes(tmp_path, encryption):
    writers = [CorpusWriter(tmp_path, encryption, 50_000) for _ in range(4)]
    results = [writer.write({"text": os.urandom(500).hex()}) for writer in writers * 30]
    assert not any(results[-4:])
    assert 48_000 < sum(path.stat().st_size for path in tmp_path.iterdir()) <= 50_000
    shutil.rmtree(tmp_path)
    assert writers[0].write({})


def test_forked_child_has_its_own_file_and_lock(tmp_path, read_numbers):
    source = """
writer.write({"number": 0})
with writer._get_state().lock:
    if not os.fork():
        writer.write({"number": 1})
        os._exit(0)
writer.write({"number": 2})
os.wait()
"""
    run_python(CREATE_WRITER + source, tmp_path)
    assert len(list(tmp_path.iterdir())) == 2
    assert read_numbers() == ([0, 1, 2], [])


@pytest.mark.parametrize("is_killed", [False, True])
def test_partial_write_loses_one_case(tmp_path, read_numbers, is_killed):
    """The file size limit interrupts a write, as a full disk does. Its signal can kill."""
    source = f"""
writer.write({{"number": 0}})
signal.signal(signal.SIGXFSZ, lambda *_: {is_killed} and os.kill(os.getpid(), signal.SIGKILL))
resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
assert not writer.write({{"number": 1, "text": os.urandom(1000).hex()}})
assert writer.write({{"number": 2}})
"""
    process = run_python(CREATE_WRITER + source, tmp_path, check=False)
    assert process.returncode == (-signal.SIGKILL if is_killed else 0), process.stderr
    numbers, [problem] = read_numbers()
    assert numbers == ([0] if is_killed else [0, 2])
    assert "line 3: skipped a case that is truncated" in problem


def test_truncation_at_any_offset_keeps_complete_lines(tmp_path, read_numbers):
    write_numbers(CorpusWriter(tmp_path, NoopEncryptionService(), 2**30), range(3))
    [path] = tmp_path.iterdir()
    data = path.read_bytes()
    for size in range(len(data)):
        path.write_bytes(data[:size])
        numbers, problems = read_numbers()
        assert numbers == list(range(data[: size + 1].count(b"\n") - 1))
        is_at_line_end = b"\n" in data[size - 1 : size + 1]
        assert len(problems) == (0 if numbers and is_at_line_end else 1)


def test_damaged_line_does_not_affect_later_lines(tmp_path, writer, read_numbers):
    write_numbers(writer, range(3))
    [path] = tmp_path.rglob("*.corpus")
    lines = path.read_bytes().splitlines(keepends=True)
    lines[2] = lines[2].swapcase()
    path.write_bytes(b"".join(lines))
    assert read_numbers() == ([0, 2], [f"{path}, line 3: skipped a case that is damaged"])


def test_crlf_and_blank_lines_are_read(tmp_path, writer, read_numbers):
    write_numbers(writer, [0, 1])
    [path] = tmp_path.rglob("*.corpus")
    path.write_bytes(path.read_bytes().replace(b"\n", b"\r\n \r\n"))
    assert read_numbers() == ([0, 1], [])


def test_damaged_header_does_not_affect_other_files(tmp_path, encryption, writer, read_numbers):
    write_numbers(writer, [0])
    [path] = tmp_path.rglob("*.corpus")
    data = path.read_bytes()
    path.write_bytes(data[:200] + data[200:220].swapcase() + data[220:])
    write_numbers(CorpusWriter(tmp_path, encryption, 2**30), [1])
    numbers, [problem] = read_numbers()
    assert numbers == [1]
    assert problem.startswith(f"{path}: skipped a file")


def test_files_can_be_moved_while_writing(tmp_path, writer, read_numbers):
    write_numbers(writer, [0, 1])
    (tmp_path / "corpus").rename(tmp_path / "host")
    write_numbers(writer, [2])
    assert read_numbers() == ([0, 1, 2], [])


def test_oversized_record_is_refused(tmp_path, writer, read_numbers, monkeypatch):
    record = {"text": "0" * 20 * 2**20}
    assert writer.write(record)
    monkeypatch.setattr(corpus_files, "MAX_RECORD_BYTES", 2**20)
    assert not writer.write(record)
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match="line 2: a case expands past the limit of 1 MiB"):
            read_numbers()
        assert tracemalloc.get_traced_memory()[1] < 5 * 2**20
    finally:
        tracemalloc.stop()


def test_wrong_key_and_empty_directory_are_named(tmp_path, writer, encryption, read_numbers):
    with pytest.raises(ValueError, match="is empty"):
        read_numbers()
    with pytest.raises(ValueError, match="is not a directory"):
        list(read_corpus(tmp_path / "missing", [], pytest.fail))
    write_numbers(writer, [0])
    with pytest.raises(ValueError, match=f"no key was given .* {encryption.key_fingerprint}"):
        list(read_corpus(tmp_path, [rsa.generate_private_key(65537, 2048)], pytest.fail))
