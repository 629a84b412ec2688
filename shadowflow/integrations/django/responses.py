"""Snapshots of Django's and DRF's responses.

A copy of a template response is rendered in the shadow, as Django renders the live response.
The live rendering is recorded, and replayed to both sides' renderings. Otherwise they would see
the effects of later requests, and could not create the rows that a page creates on demand.

A generator in the context cannot be copied. The body of such a page comes from the one rendering
that consumes it: the live one, or that of the shadow's own response.
"""

import io
import re
import weakref
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from functools import cache, cached_property, partial, wraps
from itertools import count
from time import monotonic, sleep
from typing import Any, Self

lazy from django.conf import settings as django_settings
lazy from django.core.exceptions import MiddlewareNotUsed
lazy from django.utils import timezone, translation
lazy from django.utils.module_loading import import_string
lazy from rest_framework.renderers import JSONRenderer

from ..._context import ShadowRun, get_context, use_interceptor
from ..._errors import contain_errors
from ..._recording.channel import Write
from ..._recording.clock import extract_timestamps
from ..._recording.nondeterminism import get_draw_cursor
from ..._recording.patching import Patch, intercept
from ..._recording.recorder import Recorder, get_recorder
from ..._recording.replayer import Replayer, ReplayStopped, get_replayer
from ..._settings import settings
from ..._values.copy.copier import Copier
from ..._values.introspection import get_base_names
from ..._values.paths import UnreadableError
from ..._values.tree import Deferred
from ..web.call_state import (
    CallState,
    RenderingWrites,
    find_shadow_state,
    get_call_states,
    use_call_states,
)
from ..web.messages import build_response_data, create_streaming_error

_REMEDY = "call render() in both functions"
_LIVE_RENDER_TIMEOUT_SECONDS = 2.0
# Each rendering masks the CSRF token again, and a rewrite may request it more or less often.
_CSRF_FIELD = re.compile(rb'name="csrfmiddlewaretoken" value="[A-Za-z0-9]{64}"')


class _LiveRendering:
    """The I/O and the generated values of the live response's `render()`."""

    recorder: Recorder | None = None  # set when the rendering has finished
    content: bytes | None = None

    def __init__(self, response: Any) -> None:
        self.call_state, self._get_response = CallState(), weakref.ref(response)

    def wait_until_finished(self, shadow: ShadowRun) -> None:
        timeout = min(_LIVE_RENDER_TIMEOUT_SECONDS, (shadow.deadline - monotonic()) / 4)
        deadline = monotonic() + timeout
        while not self.recorder and self._get_response() is not None and monotonic() < deadline:
            sleep(0.005)


class _BypassFragmentCache:
    """Marks a rendering's replayer. A cached fragment would hide a difference in the contexts."""


_pending_renderings: weakref.WeakKeyDictionary[Any, _LiveRendering] = weakref.WeakKeyDictionary()


def _wrap_render(original: Callable[[Any], Any]) -> Callable[[Any], Any]:
    @wraps(original)
    def render(response: Any) -> Any:
        is_pending = _pending_renderings and isinstance(response, Hashable)
        rendering = _pending_renderings.pop(response, None) if is_pending else None
        if rendering is None or get_replayer():
            return original(response)
        recorder, states = Recorder(get_recorder()), [*get_call_states(), rendering.call_state]
        try:
            with use_interceptor(recorder), use_call_states(*states):
                rendered = original(response)
            with contain_errors():
                rendering.content = rendered.content
            return rendered
        finally:
            recorder.stop()
            rendering.recorder = recorder

    return render


def _render_fragment(replayer: Replayer, original: Any, node: Any, context: Any) -> Any:
    is_bypassed = replayer.find_state(_BypassFragmentCache)
    return node.nodelist.render(context) if is_bypassed else original(node, context)


PATCHES = [
    Patch("django.template.response:SimpleTemplateResponse", "render", _wrap_render),
    intercept("django.templatetags.cache:CacheNode", "render", replay=_render_fragment),
]


@cache
def _create_template_hooks(middleware_paths: tuple[str, ...]) -> list[Any]:
    """Instantiate the middleware again, because a request has no reference to the live ones."""
    hooks = []
    for middleware in map(import_string, reversed(middleware_paths)):
        if hasattr(middleware, "process_template_response"):
            with suppress(MiddlewareNotUsed):
                hooks.append(middleware(lambda request: None).process_template_response)
    return hooks


class _EmptyIterator:
    """Replaces an iterator that cannot be copied, and detects whether a template uses it."""

    is_used = False

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        self.is_used = True
        raise StopIteration

    def __str__(self) -> str:
        self.is_used = True
        return ""

    def __getattr__(self, name: str) -> Any:
        self.is_used = True
        raise AttributeError(name)


class _ContextCopier(Copier):
    """Also copies built-in iterators such as `zip`, which a template's context often contains."""

    def __init__(self) -> None:
        super().__init__()
        self.empty_iterator = _EmptyIterator()

    def create_placeholder(self, value: Any) -> Any:
        if not hasattr(type(value), "__next__") or issubclass(type(value), io.IOBase):
            return super().create_placeholder(value)
        return self.empty_iterator

    def copy(self, value: Any, step: object = None) -> Any:
        cls = type(value)
        if not hasattr(cls, "__next__") or self.get_copy(value) is not None:
            return super().copy(value, step)
        if cls is count and (match := re.fullmatch(r"count\((\d+)\)", repr(value))):
            return self.memoize(value, count(int(match[1])))  # it has no `__reduce__`
        if cls.__module__ == "builtins" and {"__next__", "__reduce__"} <= vars(cls).keys():
            constructor, args, *state = value.__reduce__()
            copy = constructor(*self.copy(args))
            if state:
                copy.__setstate__(*state)
            return self.memoize(value, copy)
        return super().copy(value, step)


def _snapshot_write(write: Write) -> object:
    content = extract_timestamps(write.content, [])
    if type(content) is dict:  # only the first side is rendered inside the view's transaction
        content.pop("committed", None)
    return [write.target, content]


class _DeferredRendering:
    """Copies an unrendered response at once, and renders the copy when a field is requested."""

    def __init__(self, response: Any) -> None:
        self._live: _LiveRendering | None = None
        if get_context().shadow:
            self._original = response
        else:
            self._live = _pending_renderings.setdefault(response, _LiveRendering(response))
        self._language = translation.get_language()
        self._time_zone = timezone.get_current_timezone()
        self._copier = copier = _ContextCopier()
        self._response = copier.copy(response)
        for callback in copier.after_current_callbacks:
            callback()
        copier.release_originals()

    def get_field(self, name: str) -> object:
        try:
            return self._fields[name]
        finally:
            used = next((info for info in self._copier.placeholders if info.use_error), None)
            if used and (shadow := get_context().shadow):  # the default remedy, `share`, is wrong
                cause = f"{used.cls.__name__} in the context of a {type(self._response).__name__}"
                shadow.uncomparable_error = UnreadableError(cause, has_path=False, remedy=_REMEDY)

    @cached_property
    def _fields(self) -> dict[str, Any]:
        for callback in self._copier.shadow_callbacks:
            callback()
        class_name, shadow = type(self._response).__name__, get_context().shadow
        is_patched = settings.integrations is None or "django" in settings.integrations
        if not (is_patched and (replayer := get_replayer())):  # `canonicalize` has no replayer
            raise UnreadableError(class_name, remedy=_REMEDY)
        call_state = find_shadow_state() or CallState()
        if self._live and shadow and not shadow.is_inline:
            self._live.wait_until_finished(shadow)
        if self._live and (recorder := self._live.recorder) and not recorder.error:
            call_state.shared[Recorder] = recorder
            get_draw_cursor(replayer).add_draws(recorder)
            for key, values in self._live.call_state.generated_values.items():
                call_state.generated_values[key] += values
        # Both sides replay one recording, to which the first side's live reads are added.
        recorder = call_state.shared.setdefault(Recorder, Recorder())
        try:
            fields, writes = self._render(self._response, recorder, replayer, call_state)
            if self._copier.empty_iterator.is_used and self._live:
                fields["body"].data = self._get_live_content(self._live, recorder)
                writes = Replayer(recorder, replayer.allowlist).recording.get_effective_writes()
                call_state.shared[_LiveRendering] = self._live
            elif self._copier.empty_iterator.is_used:
                whole_page, writes = self._render(self._original, recorder, replayer, call_state)
                fields["body"] = whole_page["body"]
        except ReplayStopped:
            raise UnreadableError(f"{class_name}, whose rendering writes", remedy=_REMEDY) from None
        if (rendering_writes := get_context().find_state(RenderingWrites)) is not None:
            rendering_writes += map(_snapshot_write, writes)
        elif writes:  # the response is part of a write or an argument
            raise UnreadableError(f"{class_name}, whose rendering writes", remedy=_REMEDY)
        return fields

    def _get_live_content(self, live: _LiveRendering, recorder: Recorder) -> bytes:
        if live.content is None or recorder is not live.recorder:
            cause = f"an iterator in the context of an unrendered {type(self._response).__name__}"
            raise UnreadableError(cause, remedy=_REMEDY)
        return _mask_csrf_fields(live.content)

    def _render(
        self, response: Any, recorder: Recorder, outer_replayer: Replayer, source_state: CallState
    ) -> tuple[dict[str, Any], Sequence[Write]]:
        replayer = Replayer(recorder, outer_replayer.allowlist)
        replayer.set_state(get_draw_cursor(outer_replayer).copy())
        if _LiveRendering not in source_state.shared:  # a live body contains cached fragments
            replayer.get_state(_BypassFragmentCache)
        with (
            use_interceptor(replayer),
            use_call_states(CallState(source_state)),
            translation.override(self._language),
            timezone.override(self._time_zone),
        ):
            return _build_fields(_process_response(response).render()), replayer.writes


def _process_response(response: Any) -> Any:
    """Do what DRF and Django's middleware do between a view and `render()`."""
    request = response._request
    is_drf = "rest_framework.Response" in get_base_names(type(response))
    if is_drf and not hasattr(response, "accepted_renderer"):  # it is negotiated after the view
        response.accepted_renderer, response.renderer_context = JSONRenderer(), {}
        response.accepted_media_type = JSONRenderer.media_type
    if getattr(request, "resolver_match", None):  # the request passed through the middleware
        for process_response in _create_template_hooks(tuple(django_settings.MIDDLEWARE)):
            response = process_response(request, response)
    return response


def _mask_csrf_fields(content: bytes) -> bytes:
    return _CSRF_FIELD.sub(b'name="csrfmiddlewaretoken" value="masked"', content)


def _build_fields(response: Any, body: object = None, **extra_headers: str) -> dict[str, Any]:
    if body is None and getattr(response, "is_rendered", True):
        body = _mask_csrf_fields(response.content)
    headers = {**response.headers, **extra_headers}
    cookies = [("Set-Cookie", morsel.OutputString()) for morsel in response.cookies.values()]
    return build_response_data(response.status_code, [*headers.items(), *cookies], body)


def snapshot_response(response: Any) -> dict[str, Any]:
    if response.streaming:
        raise create_streaming_error(response)
    if getattr(response, "is_rendered", True):
        return _build_fields(response)
    rendering = _DeferredRendering(response)
    names = ("status", "headers", "cookies", "body")
    return {name: Deferred(partial(rendering.get_field, name)) for name in names}


def snapshot_drf_response(response: Any) -> dict[str, Any]:
    # A post-render callback may replace the response, or change its headers.
    if response.is_rendered or response._post_render_callbacks:
        return snapshot_response(response)
    content_type = response.content_type or "application/json"  # it is not negotiated yet
    fields = _build_fields(response, response.data, **{"Content-Type": content_type})
    if response.template_name:
        fields["template"] = response.template_name
    return fields
