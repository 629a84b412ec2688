"""Results that are consumed incrementally: iterators, and streaming responses."""

import io
import sys
from collections.abc import Callable, Iterable, Iterator
from copy import deepcopy
from dataclasses import dataclass
from functools import lru_cache
from types import GeneratorType
from typing import Any

lazy from django.http import HttpResponse
lazy from flask import has_request_context
lazy from werkzeug import Response

from ..._context import get_context
from ..._values.introspection import get_base_names
from ..._values.registry import TypeHandler, registry
from .files import ResponseFile
from .messages import RESPONSE_TYPE_NAME


class Stream:
    """An iterator result. A subclass is a result that contains an iterator."""

    is_response = False  # if True, the call is dropped if the stream is too large or too slow
    ends_on_close = False  # if True, the call continues after the last item, until `close()`

    def __init__(self, source: Iterable[Any]) -> None:
        self.source = source
        self.close: Callable[[], object] = getattr(source, "close", bool)

    def detach_file(self) -> None:
        """If the stream sends a file, empty `source`, and compare the file's content instead."""

    def wrap_result(self, iterator: Any) -> object:
        """Return the caller's result, with `iterator` in place of `source`."""
        return iterator

    def build_result(self, items: list[Any]) -> object:
        """Return the value to compare, given all of the items of `source`."""
        return items


class _FlaskPage(Stream):
    """The result of `stream_with_context` or `stream_template`, whose chunks are arbitrary."""

    is_response = True

    def build_result(self, items: list[Any]) -> object:
        item_types = set(map(type, items))
        if item_types == {bytes}:
            return b"".join(items)
        return "".join(items) if all(issubclass(cls, str) for cls in item_types) else items


class _FlaskGenerator(Stream):
    """A generator that a view may return. It differs from a list, which Flask sends as JSON."""

    is_response = True

    def build_result(self, items: list[Any]) -> object:
        return GeneratedItems(items)


@dataclass(repr=False)
class GeneratedItems:
    items: list[Any]


@dataclass(repr=False)
class _FileResponse:
    empty_response: Any
    file: ResponseFile


def _snapshot_file_response(value: _FileResponse) -> dict[str, Any]:
    response = value.empty_response
    data = registry[type(response)].snapshot(response)
    return value.file.replace_body(data, response.headers.get("Content-Length"))


registry.register({_FileResponse: TypeHandler(_snapshot_file_response, RESPONSE_TYPE_NAME)})


class _ResponseStream(Stream):
    """`copy` is made before the body is read, because middleware adds headers to `response`."""

    is_response = True
    _file: ResponseFile | None = None
    _source_name: str
    _file_name: str
    _body_name: str

    def __init__(self, response: Any, copy: Any) -> None:
        super().__init__(getattr(response, self._source_name))
        self._response, self._copy = response, copy

    def detach_file(self) -> None:
        if file := ResponseFile.find(getattr(self._response, self._file_name, None)):
            self._file, self.source = file, ()

    def wrap_result(self, iterator: Any) -> object:
        if self._file:
            list(iterator)
        else:
            setattr(self._response, self._source_name, iterator)
        return self._response

    def build_result(self, items: list[Any]) -> object:
        setattr(self._copy, self._body_name, items)
        return _FileResponse(self._copy, self._file) if self._file else self._copy


class _DjangoStream(_ResponseStream):
    _source_name, _file_name, _body_name = "streaming_content", "file_to_stream", "content"

    def __init__(self, response: Any) -> None:
        copy = HttpResponse(status=response.status_code)
        copy.headers, copy.cookies = deepcopy((response.headers, response.cookies))
        super().__init__(response, copy)
        if get_context().shadow:  # `response.close` would also send `request_finished`
            self.close = lambda: [close() for close in response._resource_closers]


class _WerkzeugStream(_ResponseStream):
    _source_name = _file_name = _body_name = "response"

    def __init__(self, response: Any) -> None:
        copy = Response(status=response.status)
        copy.headers = response.headers.copy()
        super().__init__(response, copy)


class _TupleStream(Stream):
    """A Flask view's `(body, status)`."""

    def __init__(self, body: Stream, other_items: tuple[object, ...]) -> None:
        self.source, self.close, self.is_response = body.source, body.close, body.is_response
        self._body, self._other_items = body, other_items

    def detach_file(self) -> None:
        self._body.detach_file()
        self.source = self._body.source

    def wrap_result(self, iterator: Any) -> object:
        return self._body.wrap_result(iterator), *self._other_items

    def build_result(self, items: list[Any]) -> object:
        return self._body.build_result(items), *self._other_items


@lru_cache(maxsize=1024)
def _get_stream_class(cls: type) -> type[Stream] | None:
    if cls is tuple:
        return _TupleStream
    if issubclass(cls, Stream | Iterator):
        return None if issubclass(cls, io.IOBase) else Stream
    base_names = get_base_names(cls)
    if "django.StreamingHttpResponse" in base_names:
        return _DjangoStream
    return _WerkzeugStream if "werkzeug.Response" in base_names else None


def find_stream_in(result: Any, compare_iterators: bool) -> Stream | None:
    """Return the stream that `result` is or contains. Files are excluded, as callers seek them."""
    cls: Any = type(result)
    if (stream_class := _get_stream_class(cls)) is None:
        return None
    if stream_class is _TupleStream:
        has_body = result and type(result[0]) is not tuple
        body = find_stream_in(result[0], compare_iterators) if has_body else None
        return body and _TupleStream(body, result[1:])
    if stream_class is _DjangoStream:
        return None if result.is_async else _DjangoStream(result)
    if stream_class is _WerkzeugStream:
        return None if result.is_sequence else _WerkzeugStream(result)
    if issubclass(cls, Stream):
        return result  # type: ignore[no-any-return]
    if cls is GeneratorType and result.gi_code.co_qualname.startswith("stream_with_context."):
        return _FlaskPage(result)
    if compare_iterators:
        return Stream(result)
    is_page = cls is GeneratorType and "flask" in sys.modules and has_request_context()
    return _FlaskGenerator(result) if is_page else None
