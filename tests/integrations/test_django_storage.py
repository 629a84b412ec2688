"""Django's file storage: changes happen once, and reads are replayed."""

import io
import os
import threading

import pytest
from apps.django_site import User  # noqa: F401 (configures Django)
from django.contrib.staticfiles.storage import StaticFilesStorage
from django.core.files import File
from django.core.files.base import ContentFile
from django.core.files.storage import FileSystemStorage, InMemoryStorage, Storage
from django.core.files.uploadedfile import SimpleUploadedFile, TemporaryUploadedFile
from django.db import models
from django.test.utils import isolate_apps
from PIL import Image

from shadowflow.integrations.files.content import MAX_COPIED_BYTES


class RemoteFile(File):
    """Like the files of django-storages, it downloads on first use and uploads when closed."""

    def __init__(self, storage, name, mode):
        self.storage, self.name, self.mode, self.buffer = storage, name, mode, None
        self.size = 0 if "w" in mode else storage.size(name)

    @property
    def file(self):
        if self.buffer is None:
            self.buffer = io.BytesIO(b"" if "w" in self.mode else self.storage.objects[self.name])
        return self.buffer

    def close(self):
        if "w" in self.mode:
            self.storage.objects[self.name] = self.file.getvalue()
        self.buffer = None


class RemoteStorage(Storage):
    def __init__(self, location):
        self.objects = {}

    def _open(self, name, mode):
        return RemoteFile(self, name, mode)

    def _save(self, name, content):
        self.objects[name] = b"".join(content.chunks())
        return name

    def delete(self, name):
        del self.objects[name]

    def exists(self, name):
        return name in self.objects

    def listdir(self, path):
        return [], list(self.objects)

    def size(self, name):
        if name not in self.objects:
            raise FileNotFoundError(name)
        return len(self.objects[name])


@pytest.fixture(params=[FileSystemStorage, InMemoryStorage, RemoteStorage])
def storage(request, tmp_path):
    storage = request.param(location=tmp_path / "media")
    storage.save("old.txt", ContentFile(b"old"))
    return storage


def read_files(storage):
    contents = {}
    for name in storage.listdir("")[1]:
        with storage.open(name) as file:
            contents[name] = file.read()
    return contents


def create_image():
    Image.new("RGB", (8, 6)).save(stream := io.BytesIO(), "PNG")
    return stream.getvalue()


def save_under_taken_name(storage):
    name = storage.save("old.txt", ContentFile(b"new"))
    return name, storage.size(name)


def move_file(storage):
    before = storage.exists("new.txt"), storage.listdir("")
    with storage.open("old.txt") as file:
        storage.save(name="new.txt", content=file)
    storage.delete("old.txt")
    with pytest.raises(FileNotFoundError):
        storage.open("old.txt")
    return before, storage.exists("old.txt"), read_files(storage)


def write_opened_file(storage):
    with storage.open("new.txt", "wb") as file:
        file.write(b"a")
        file.writelines([b"b", b"c"])
    return read_files(storage)


@pytest.mark.parametrize(
    ("function", "contents"),
    [
        (save_under_taken_name, [b"new", b"old"]),
        (move_file, [b"old"]),
        (write_opened_file, [b"abc", b"old"]),
    ],
)
def test_change_happens_once_and_matches_itself(create_flow, storage, function, contents):
    flow = create_flow()
    flow.compare(function, function, storage)
    is_content_lost = function is move_file and isinstance(storage, RemoteStorage)
    assert flow.outcomes == ["uncomparable" if is_content_lost else "match"], flow.line
    assert sorted(read_files(storage).values()) == contents


@pytest.mark.parametrize(
    ("candidate", "path"),
    [
        (lambda storage: storage.save("a", ContentFile(b"2")), "@.files[0].content"),
        (lambda storage: storage.save("b", io.BytesIO(b"1")), "@.files[0].name"),
        (lambda storage: storage.delete("old.txt"), "@.files[0].action"),
        (lambda storage: write_opened_file(storage), "@.files[0].content"),
        (lambda storage: None, "@.files[0]"),
    ],
)
def test_different_change_is_a_mismatch(create_flow, storage, candidate, path):
    flow = create_flow()
    flow.compare(lambda: storage.save("a", ContentFile(b"1")), lambda: [candidate(storage), "a"][1])
    assert flow.outcomes == ["mismatch"] and path in flow.comparisons[0].paths
    assert read_files(storage) == {"old.txt": b"old", "a": b"1"}


@pytest.mark.parametrize("allows_everything", [False, True])
def test_allow_and_recheck_leave_no_orphan(create_flow, tmp_path, allows_everything):
    storage = FileSystemStorage(tmp_path)
    flow = create_flow(allow=["*" if allows_everything else tmp_path], recheck=True)
    flow.compare(
        lambda: storage.save("a", ContentFile(b"1")), lambda: storage.save("a", ContentFile(b"2"))
    )
    assert (flow.outcomes, os.listdir(tmp_path)) == (["mismatch"], ["a"])


@pytest.mark.parametrize("size", [1, MAX_COPIED_BYTES + 1])
def test_moved_upload_matches_itself(create_flow, storage, size):
    def save_upload(upload):
        with storage.open(storage.save(upload.name, upload)) as file:
            return len(file.read())

    flow = create_flow()
    with TemporaryUploadedFile("upload", "text/plain", size, None) as upload:
        upload.write(bytes(size))
        upload.flush()
        assert flow.compare(save_upload, save_upload, upload) == size
    assert flow.outcomes == ["match"], flow.line
    assert read_files(storage).keys() == {"old.txt", "upload"}


@isolate_apps("django.contrib.auth")
def test_image_field_with_thumbnail_matches_itself(create_flow, storage):
    class Photo(models.Model):
        image = models.ImageField(storage=storage, width_field="width")
        thumbnail = models.ImageField(storage=storage)
        width = models.IntegerField(null=True)

        class Meta:
            app_label = "auth"

    def save_photo(upload):
        photo, stream = Photo(), io.BytesIO()
        photo.image.save(upload.name, upload, save=False)
        with photo.image.open() as file:
            Image.open(file).resize((4, 3)).save(stream, "PNG")
        photo.thumbnail.save("small.png", File(stream), save=False)
        if isinstance(storage, FileSystemStorage):
            with Image.open(photo.image.path) as image:
                image.rotate(90).save(photo.image.path)
        return photo.image.name, photo.width, photo.thumbnail.height

    flow = create_flow()
    for _ in range(2):
        result = flow.compare(save_photo, save_photo, SimpleUploadedFile("a.png", create_image()))
        assert (result[1:], flow.outcomes[-1]) == ((8, 3), "match"), flow.lines
    assert len(read_files(storage)) == 5


def test_caller_downloads_remote_file_once(create_flow):
    class CountingStorage(RemoteStorage):
        def _open(self, name, mode):
            download_threads.append(threading.current_thread())
            return super()._open(name, mode)

    storage, download_threads = CountingStorage(""), []
    storage.objects = {"a": b"old"}
    flow = create_flow(share=[download_threads])
    flow.compare(lambda: read_files(storage), lambda: read_files(storage))
    assert flow.outcomes == ["match"], flow.line
    assert download_threads.count(threading.current_thread()) == 1


def test_unrecorded_read_sees_the_initial_state(create_flow, tmp_path):
    def save_checked():
        return not storage.exists("a") and storage.save("a", ContentFile(b"1"))

    storage, flow = FileSystemStorage(tmp_path), create_flow()
    flow.compare(lambda: storage.save("a", ContentFile(b"1")), save_checked)
    assert flow.outcomes == ["match"], flow.line


def test_unrecorded_read_of_a_changed_remote_file_is_stale(create_flow):
    storage, flow = RemoteStorage(""), create_flow()
    storage.objects = {"a": b"old"}
    flow.compare(lambda: storage.delete("a"), lambda: storage.exists("a") or storage.delete("a"))
    assert flow.outcomes == ["uncomparable"], flow.line


def test_removing_a_saved_file_by_path_is_compared(create_flow, tmp_path):
    def save_file():
        return storage.path(storage.save("a", ContentFile(b"1")))

    storage, flow = FileSystemStorage(tmp_path), create_flow()
    flow.compare(lambda: save_file() and None, lambda: os.remove(save_file()))
    assert (flow.outcomes, os.listdir(tmp_path)) == (["mismatch"], ["a"])


def test_unseekable_content_is_saved_whole(create_flow, storage):
    def save_stream():
        read_descriptor, write_descriptor = os.pipe()
        with open(write_descriptor, "wb") as pipe:
            pipe.write(b"piped")
        with open(read_descriptor, "rb") as pipe:
            return storage.save("a", pipe)

    flow = create_flow()
    flow.compare(save_stream, save_stream)
    assert (flow.outcomes, read_files(storage)["a"]) == (["uncomparable"], b"piped")


def test_static_files_are_read_without_recording(create_flow, tmp_path):
    class GrowingStorage(StaticFilesStorage):
        def size(self, name):
            return next(sizes)

    sizes = iter([1, 2])
    storage, flow = GrowingStorage(tmp_path, "/static/"), create_flow(share=[sizes])
    flow.compare(lambda: storage.size("a.css"), lambda: storage.size("a.css") - 1)
    assert flow.outcomes == ["match"], flow.line
