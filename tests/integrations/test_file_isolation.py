"""Locks, descriptors, directories and buffers: live code is unaffected, and a match is true."""

import bz2
import fcntl
import functools
import glob
import io
import logging
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
from os import remove

import pytest
from apps.django_site import User  # noqa: F401 (configures Django)
from django.http import FileResponse

from shadowflow.integrations.files.content import MAX_COPIED_BYTES

requires_linux = pytest.mark.skipif(sys.platform != "linux", reason="uses /proc or F_OFD_GETLK")


@pytest.fixture
def directory(tmp_path):
    (tmp_path / "tree" / "empty").mkdir(parents=True)
    for index in range(20):
        (tmp_path / "tree" / f"{index}.txt").write_text("old")
    return tmp_path / "tree"


def is_locked(path):
    code = "import fcntl, sys; fcntl.lockf(open(sys.argv[1], 'a'), fcntl.LOCK_EX | fcntl.LOCK_NB)"
    process = subprocess.run([sys.executable, "-S", "-c", code, path], capture_output=True)
    return b"BlockingIOError" in process.stderr


@requires_linux
@pytest.mark.parametrize("size", [1, MAX_COPIED_BYTES + 1])
def test_live_lock_survives_recording_and_reading(create_flow, tmp_path, size):
    def acquire_lock():
        files.append(file := path.open("ab"))
        fcntl.lockf(file, fcntl.LOCK_EX)

    flow, path, files = create_flow(), tmp_path / "lock", []
    path.write_bytes(bytes(size))
    flow.compare(acquire_lock, lambda: None)
    assert flow.wait(30) and is_locked(path)
    flow.compare(lambda: size, lambda: len(path.read_bytes()))
    assert flow.outcomes[-1] == "match" and is_locked(path)
    files[0].close()
    assert not is_locked(path)


def test_shadow_takes_no_real_lock(create_flow, directory):
    def acquire_lock():
        with open(directory / "0.txt") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)

    flow = create_flow()
    with open(directory / "0.txt") as live_file:
        fcntl.flock(live_file, fcntl.LOCK_EX)
        flow.compare(lambda: None, acquire_lock)
        assert flow.outcomes == ["match"]


@pytest.mark.parametrize(
    "change",
    [
        lambda number: os.fchmod(number, 0o400),
        lambda number: os.chmod(number, 0o400),
        lambda number: os.utime(number, (1, 1)),
        lambda number: fcntl.fcntl(number, fcntl.F_SETLK, bytes(32)),
    ],
)
def test_change_through_descriptor_is_blocked(create_flow, directory, change):
    def change_file():
        with open(path) as file:
            change(file.fileno())

    flow, status = create_flow(), (path := directory / "0.txt").stat()
    flow.compare(lambda: None, change_file)
    assert flow.outcomes == ["error"] and "changed a file" in flow.line["reason"]
    assert (path.stat().st_mode, path.stat().st_mtime) == (status.st_mode, status.st_mtime)


@requires_linux
def test_permissions_set_through_descriptor_are_compared(create_flow, tmp_path):
    def write_key(permissions):
        with open(tmp_path / "key", "w") as file:
            os.fchmod(file.fileno(), permissions)

    flow = create_flow()
    flow.compare(lambda: write_key(0o600), lambda: write_key(0o640))
    assert flow.wait(30) and flow.comparisons[0].paths == ("@.files[0].permissions",)


@functools.cache
def get_export_directory(parent):
    (parent / "exports").mkdir(exist_ok=True)
    return parent / "exports"


def test_lazy_initialization_cannot_change_files(create_flow, tmp_path):
    flow = create_flow()
    flow.compare(lambda: None, lambda: get_export_directory(tmp_path))
    assert flow.outcomes == ["error"] and get_export_directory(tmp_path).is_dir()


@pytest.mark.parametrize(("text", "outcome"), [("a", "match"), ("b", "mismatch")])
def test_buffered_text_is_compared(create_flow, tmp_path, text, outcome):
    def write_text(text):
        file = (tmp_path / "output").open("w")
        file.write(text)
        files.append(file)

    files = []
    flow = create_flow(share=[files])
    flow.compare(lambda: write_text("a"), lambda: write_text(text))
    assert flow.outcomes == [outcome]
    for file in files:
        file.close()


@pytest.mark.parametrize(
    "change", [lambda path: path.chmod(0o600), lambda path: path.with_name("link").symlink_to(path)]
)
def test_unrecorded_change_below_temporary_directory_is_uncomparable(
    create_flow, directory, monkeypatch, change
):
    monkeypatch.setattr(tempfile, "tempdir", str(directory.parent))
    flow = create_flow()
    flow.compare(lambda: change(directory / "0.txt"), lambda: None)
    assert flow.outcomes == ["uncomparable"]


def remove_directories(directory):
    (directory / "empty").rmdir()
    with pytest.raises(OSError, match="not empty"):
        directory.rmdir()


def remove_listed_files(directory):
    for path in (paths := glob.glob(f"{directory}/1*")):
        os.remove(path)
    return paths, os.listdir(directory)


def remove_tree(directory):
    names = os.listdir(directory)
    shutil.rmtree(directory)
    return names, directory.exists()


@pytest.mark.parametrize(
    "function",
    [
        *(remove_directories, remove_listed_files, remove_tree),
        lambda directory: (directory / "new").touch(exist_ok=False),
        lambda directory: shutil.copytree(directory, directory.with_name("copy")),
        lambda directory: remove(directory / "0.txt"),
        lambda directory: bz2.open(directory / "a.bz2", "w").close(),
        lambda directory: tarfile.open(directory / "a.tar", "w").close(),
    ],
)
def test_change_is_private_and_matches_itself(create_flow, directory, function):
    flow, paths = create_flow(), set(directory.parent.rglob("*"))
    flow.compare(lambda _: None, function, directory)
    assert flow.outcomes == ["mismatch"] and set(directory.parent.rglob("*")) == paths
    flow.compare(function, function, directory)
    assert flow.outcomes[1] == "match", flow.lines
    assert set(directory.parent.rglob("*")) != paths and io.open is open


def test_removing_tree_with_link_is_uncomparable(create_flow, directory):
    (directory / "link").symlink_to(directory.parent)
    flow = create_flow()
    flow.compare(remove_tree, remove_tree, directory)
    assert flow.outcomes == ["uncomparable"] and os.listdir(directory.parent) == []


def test_file_of_logging_handler_is_not_compared(create_flow, tmp_path):
    def run_job():
        logger = logging.getLogger("file_isolation")
        logger.addHandler(handler := logging.FileHandler(tmp_path / "job.txt"))
        logger.warning("started")
        logger.removeHandler(handler)
        handler.close()

    flow = create_flow()
    flow.compare(run_job, run_job)
    assert flow.outcomes == ["match"] and (tmp_path / "job.txt").read_text() == "started\n"


def test_response_may_close_its_temporary_file(create_flow):
    def download_file():
        file = tempfile.NamedTemporaryFile()  # noqa: SIM115
        file.write(b"content")
        file.seek(0)
        return FileResponse(file, filename="export.csv")

    flow = create_flow()
    response = flow.compare(download_file, download_file)
    assert b"".join(response) == b"content"
    response.close()
    assert flow.outcomes == ["match"], flow.lines
