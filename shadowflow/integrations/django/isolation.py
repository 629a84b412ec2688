"""Gives a shadow Django's request-local state, and declares the Django integration."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, Self

from django.conf import settings
from django.utils.functional import SimpleLazyObject
lazy from django import urls
lazy from django.utils import timezone, translation

from ..._context import ShadowRun
from ..._recording.interceptor import Interceptor
from ..._recording.nondeterminism import replay_clock, replay_module_results, replay_results
from ..._recording.patching import intercept
from ..._recording.recorder import Recorder
from ..._values.copy.copier import Copier
from ..base import Integration, Isolation
from ..web.bodies import record_body_call
from ..web.call_state import CallState, update_call_states
from ..web.middleware_state import get_middleware_states, observe_error_handler
from ..web.routes import RequestTarget
from ..web.uploads import retain_uploads
from . import database, responses, routes, sessions, stored_calls
from .cases import LOADED_VALUE


def _parse_multipart(_interceptor: Interceptor, original: Any, parser: Any) -> Any:
    form, files = original(parser)
    retain_uploads((upload for _, uploads in files.lists() for upload in uploads), "file")
    return form, files


def _tee_read(
    name: str, _: Recorder, original: Any, request: Any, *args: Any, **kwargs: Any
) -> Any:
    chunk = original(request, *args, **kwargs)
    record_body_call(request.META, name, chunk, *args, *kwargs.values())
    return chunk


def _set_up_lazy_object(recorder: Recorder, original: Any, lazy_object: Any) -> None:
    """A case cannot load `request.user` again, so it stores what the serving function loaded."""

    def store_loaded_value(state: CallState) -> None:
        copier = state.copier
        if copier and type(copy := copier.get_copy(lazy_object)) is SimpleLazyObject:
            vars(copy)[LOADED_VALUE] = copier.copy(lazy_object._wrapped)

    original(lazy_object)
    if recorder.is_for_case:
        update_call_states(store_loaded_value)


def _create_debug_page(_: Interceptor, original: Any, *args: Any, **kwargs: Any) -> Any:
    for state in get_middleware_states():
        state.has_debug_page = True
    return original(*args, **kwargs)


class DjangoIsolation(Isolation):
    def __init__(self, copier: Copier) -> None:
        # asgiref stores these per thread, so the copied context does not include them.
        self._language = translation.get_language()
        self._time_zone = timezone.get_current_timezone()
        self._script_prefix = urls.get_script_prefix()
        self._urlconf = urls.get_urlconf()
        self._live_state = CallState().activate()
        self._live_state.copier = copier

    @classmethod
    def capture(cls, copier: Copier) -> Self | None:
        return cls(copier) if settings.configured else None

    @staticmethod
    def find_request(args: Sequence[object]) -> RequestTarget | None:
        return routes.find_target(args) if settings.configured else None

    @contextmanager
    def isolate_shadow(self, shadow: ShadowRun) -> Iterator[None]:
        # The shadow starts with either the captured values or the defaults, so skip each default.
        if self._language is None:
            translation.deactivate_all()
        elif self._language != settings.LANGUAGE_CODE:
            translation.activate(self._language)
        if self._time_zone is not timezone.get_default_timezone():
            timezone.activate(self._time_zone)
        if self._script_prefix != "/":
            urls.set_script_prefix(self._script_prefix)
        if self._urlconf:
            urls.set_urlconf(self._urlconf)
        self._shadow_state = CallState(self._live_state).activate()
        yield

    def get_changes(self, *, is_live: bool) -> dict[str, object]:
        state = self._live_state if is_live else self._shadow_state
        if state.error:
            raise state.error
        return {"session": sessions.get_session_changes(state)}


INTEGRATION = Integration(
    # Before asgiref 3.9.1, a shadow's change of language or time zone reaches the live request.
    minimum_versions={"django": "5.2", "asgiref": "3.9.1"},
    private_names={
        "django.contrib.messages.storage.base:BaseStorage": "_loaded_messages _queued_messages",
        "django.contrib.sessions.backends.base:SessionBase": "_session_cache _session_key",
        "django.db.models.base:Model": "_prefetched_objects_cache _state",
        "django.db.models.fields.files:FieldFile": "_committed _file",
        "django.db.models.query:QuerySet": (
            "_chain _hints _known_related_objects _prefetch_done _result_cache"
        ),
        "django.db.models.query:RawQuerySet": "_clone _result_cache",
        "django.http.request:HttpRequest": "_body _files _post _read_started _stream",
        "django.http.response:HttpResponseBase": "_resource_closers",
        "django.template.response:SimpleTemplateResponse": "_post_render_callbacks _request",
        "django.utils.functional:LazyObject": "_setup _wrapped",
        "oscar.apps.catalogue.product_attributes:QuerysetCache": "_queryset _queryset_iterator",
        "rest_framework.request:Request": (
            "_auth _authenticator _data _files _full_data _request _stream _user"
        ),
        **database.PRIVATE_NAMES,
    },
    patches=[
        intercept("django.utils.functional:SimpleLazyObject", "_setup", record=_set_up_lazy_object),
        *[
            intercept("django.http.request:HttpRequest", name, record=partial(_tee_read, name))
            for name in ("read", "readline")
        ],
        intercept("django.http.multipartparser:MultiPartParser", "parse", _parse_multipart),
        replay_clock("django.utils.timezone", "now"),
        # A template formats the time as prose, which is not recognized as a timestamp.
        replay_results("django.template.defaultfilters", "timesince"),
        replay_results("django.template.defaultfilters", "timeuntil"),
        replay_module_results("django.template.defaulttags", "datetime.now"),
        replay_module_results("django.contrib.humanize.templatetags.humanize", "datetime.now"),
        observe_error_handler("django.core.handlers.exception", "response_for_exception"),
        observe_error_handler(
            "django.core.handlers.base:BaseHandler", "process_exception_by_middleware"
        ),
        observe_error_handler("rest_framework.views:APIView", "handle_exception"),
        intercept("django.views.debug", "technical_500_response", _create_debug_page),
        *routes.PATCHES,
        *sessions.PATCHES,
        *stored_calls.PATCHES,
        *responses.PATCHES,
        *database.PATCHES,
    ],
    isolations=[DjangoIsolation, database.DatabaseIsolation],
)
