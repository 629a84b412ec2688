"""Plain file writes: they happen once, and a shadow sees the state that preceded them."""

import glob
import gzip
import io
import os
import pickle
import shutil
import tempfile
import uuid
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import flask
import pytest
from PIL import Image
from support import run_cli

from shadowflow import NoopEncryptionService
from shadowflow.integrations.files import content
from shadowflow.testing import load_cases, run_suite
from shadowflow.wsgi import ShadowMiddleware

LARGE_SIZE = content.MAX_COPIED_BYTES + 1


def create_directory(path):
    path.mkdir()
    (path / "old.txt").write_text("old")
    return path


@pytest.fixture
def directory(tmp_path):
    return create_directory(tmp_path / "uploads")


def read_tree(directory):
    paths = directory.rglob("*")
    return {path.relative_to(directory): path.is_file() and path.read_bytes() for path in paths}


def save_under_available_name(directory):
    index = 0
    while os.path.exists(path := directory / f"{index}.txt"):
        index += 1
    with open(path, "x") as file:
        file.write("new")
    return file.name, path.stat().st_size


def replace_atomically(directory):
    (directory / "next").write_text((directory / "old.txt").read_text() + "!")
    os.replace(directory / "next", dst=directory / "old.txt")


def append_line(directory):
    with open(file=directory / "old.txt", mode="a+") as file:
        file.write("line")
        file.seek(0)
        return file.read()


def remove_twice(directory):
    os.remove(directory / "old.txt")
    try:
        os.remove(directory / "old.txt")
    except FileNotFoundError as error:
        return str(error), os.listdir(directory)


def save_thumbnail(directory):
    os.makedirs(directory / "a" / "b")
    Image.new("RGB", (8, 8)).save(path := directory / "a" / "b" / "image.png")
    with Image.open(path) as image:
        image.resize((2, 2)).save(path)
    return Image.open(io.BytesIO(path.read_bytes())).size


def list_before_and_after(directory):
    before = sorted(os.listdir(directory)), sorted(glob.glob(f"{directory}/**", recursive=True))
    (directory / "a").mkdir()
    shutil.copy2(directory / "old.txt", directory / "a")
    (directory / "old.txt").unlink()
    return before, list(os.walk(directory)), list(directory.rglob("*.txt"))


def move_temporary_file(directory):
    with tempfile.NamedTemporaryFile(delete=False) as file:
        file.write(b"new")
    return shutil.move(file.name, directory / "new")


def write_archives(directory):
    with zipfile.ZipFile(directory / "a.zip", "w") as archive:
        archive.write(directory / "old.txt", "old.txt")
    with gzip.GzipFile(directory / "a.gz", "wb", mtime=0) as file:
        file.write(b"new")


def write_in_thread(directory):
    with ThreadPoolExecutor(1) as executor:
        return executor.submit((directory / "new").write_text, "new").result()


@pytest.mark.parametrize(
    "function",
    [
        *(save_under_available_name, replace_atomically, append_line, remove_twice, save_thumbnail),
        *(list_before_and_after, move_temporary_file, write_archives, write_in_thread),
    ],
)
def test_change_happens_once_and_is_compared(create_flow, directory, tmp_path, function):
    function(expected_directory := create_directory(tmp_path / "expected"))
    flow = create_flow(recheck=True)
    result = flow.compare(function, function, directory)
    assert flow.outcomes == ["match"], flow.line
    assert read_tree(directory).keys() == read_tree(expected_directory).keys()

    initial_tree = read_tree(other_directory := create_directory(tmp_path / "other"))
    flow.compare(lambda _: result, function, other_directory)
    assert (flow.outcomes[1], read_tree(other_directory)) == ("mismatch", initial_tree)
    assert any(path.startswith("@.files[") for path in flow.comparisons[1].paths)


@pytest.mark.parametrize(
    ("candidate", "paths"),
    [
        (lambda path: path.with_name("a").write_text("1") and path.with_name("a").rename(path), ()),
        (lambda path: path.write_text("2"), ("@.files[0].content",)),
        (lambda path: path.with_name("b").write_text("1"), ("@.files[0].name",)),
        (lambda path: path.write_text("1") and path.chmod(0o777), ("@.files[0].permissions",)),
        (lambda path: None, ("@.files[0]",)),
    ],
)
def test_net_changes_are_compared(create_flow, directory, candidate, paths):
    flow, path = create_flow(), directory / "private"
    flow.compare(lambda: path.write_text("1"), lambda: [candidate(path), 1][1])
    assert flow.wait(30) and flow.comparisons[0].paths == paths
    assert sorted(os.listdir(directory)) == ["old.txt", "private"]
    assert "private" not in str(flow.lines)


def test_logs_and_temporary_files_are_not_compared(create_flow, directory, tmp_path, monkeypatch):
    def write_unique_text():
        with open(directory / "application.log", "a") as file:
            file.write(f"{id(file)}\n")
        Path(tempfile.gettempdir(), "scratch").write_text(str(uuid.uuid4()))
        with tempfile.TemporaryDirectory() as name:
            Path(name, "scratch").write_text(name)

    (temporary_directory := tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(temporary_directory))
    flow = create_flow()
    for candidate in write_unique_text, lambda: None:
        flow.compare(write_unique_text, candidate)
    assert flow.outcomes == ["match"] * 2
    assert len((directory / "application.log").read_text().splitlines()) == 2
    assert os.listdir(temporary_directory) == ["scratch"]  # the shadow's copies are removed


def test_large_file_is_compared_by_hash(create_flow, directory):
    flow, path = create_flow(), directory / "large"
    for last_byte in b"a", b"a", b"b":  # the later calls overwrite a large file
        flow.compare(
            lambda _: path.write_bytes(bytes(LARGE_SIZE) + b"a"),
            lambda last_byte: path.write_bytes(bytes(LARGE_SIZE) + last_byte),
            last_byte,
        )
        assert flow.wait(30)
    assert [item.paths for item in flow.comparisons] == [(), (), ("@.files[0].content.sha256",)]


def test_lost_content_of_large_file_is_uncomparable(create_flow, directory):
    def reverse_content():
        return path.write_bytes(path.read_bytes()[::-1] + b"a")

    (path := directory / "large").write_bytes(bytes(LARGE_SIZE))
    flow = create_flow()
    assert flow.compare(reverse_content, reverse_content) == LARGE_SIZE + 1
    assert flow.outcomes == ["uncomparable"] and "overwritten" in flow.line["reason"]


def test_file_past_the_limit_is_uncomparable(create_flow, directory):
    def create_sparse_file():
        with open(directory / "huge", "wb") as file:
            return file.truncate(2**33)

    flow = create_flow()
    assert flow.compare(create_sparse_file, create_sparse_file) == 2**33
    assert flow.outcomes == ["uncomparable"] and "256 MiB" in flow.line["reason"]


def test_flask_upload_matches_itself(create_flow, directory):
    app, flow = flask.Flask(__name__), create_flow()

    @app.post("/")
    def upload_file():
        os.makedirs(directory / "user", exist_ok=True)
        path = directory / "user" / str(len(os.listdir(directory / "user")))
        flask.request.files["file"].save(path)
        return {"name": path.name, "size": os.path.getsize(path)}

    app.wsgi_app = ShadowMiddleware(flow, app.wsgi_app, app.wsgi_app)
    for size in 1, LARGE_SIZE:
        data = {"file": (io.BytesIO(bytes(size)), "a.bin")}
        assert app.test_client().post("/", data=data, buffered=True).json["size"] == size
        assert flow.outcomes[-1] == "match", flow.lines
    assert sorted(os.listdir(directory / "user")) == ["0", "1"]


def test_case_has_the_initial_state(create_flow, directory, tmp_path):
    flow = create_flow(encryption=NoopEncryptionService(), capture_inputs=True)
    flow.compare(replace_atomically, lambda _: None, directory)
    assert flow.outcomes == ["mismatch"]
    log = "\n".join(map(flask.json.dumps, flow.lines)).encode()
    (tmp_path / "cases.jsonl").write_text(run_cli("decrypt", "--json", "-", stdin=log).stdout)
    cases = load_cases(tmp_path / "cases.jsonl")

    def write_expected_text(directory):
        (directory / "old.txt").write_text("old!")

    [comparison] = run_suite(flow, replace_atomically, write_expected_text, cases)
    assert (comparison.outcome, (directory / "old.txt").read_text()) == ("match", "old!")


def test_patched_functions_behave_like_builtins(create_flow):
    class Reader:
        get_status = os.stat

    create_flow()
    assert Reader().get_status(__file__).st_size > 0
    assert os.stat in os.supports_fd and io.open == open
    assert pickle.loads(pickle.dumps([open, os.remove])) == [open, os.remove]
