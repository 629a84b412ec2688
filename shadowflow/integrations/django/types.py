"""The type handlers for Django, DRF and Oscar."""

from copy import deepcopy
from functools import partial
from types import MethodType
from typing import Any

lazy from django.db import connections
lazy from django.utils.connection import ConnectionProxy
lazy from django.utils.functional import SimpleLazyObject, empty

from ..._values.copy.copier import Copier, create_placeholder, share_original
from ..._values.copy.objects import copy_object
from ..._values.introspection import PublicNames
from ..._values.paths import declare_field_names
from ..._values.registry import TypeHandler, TypeHandlers
from ..web.call_state import defer_loading
from ..web.messages import RESPONSE_TYPE_NAME, snapshot_environ
from ..web.uploads import build_upload_data
from . import cases, copies, responses, rows

# A form's configuration, which its HTML reflects, and the values that it computes lazily.
_IGNORED_FORM_ATTRIBUTES = (
    *("fields", "renderer", "error_class", "bound_field_class", "helper", "_bound_fields_cache"),
    *("_errors", "_non_form_errors", "cleaned_data", "_validate_unique", "_validate_constraints"),
    *("_queryset", "_object_dict", "_pk_field", "save_m2m", "username_field"),
)
# The application's configuration: model fields and relations, templates, storage and settings.
_SHARED_CLASSES = (
    *("django.RegisterLookupMixin", "django.ForeignObjectRel", "django.Template"),
    *("django.BaseRenderer", "django.Storage", "rest_framework.APISettings"),
)
declare_field_names(["rendered", "cleaned_data"])
_copy_attributes = partial(copy_object, {})


def _snapshot_lazy_object(lazy_object: Any) -> Any:
    if lazy_object._wrapped is not empty:
        return lazy_object._wrapped
    copy = copies.copy_lazy_object(Copier(), lazy_object)

    def load_value() -> Any:
        copy._setup()
        return copy._wrapped

    return defer_loading(load_value)


def _create_lazy_object_handler(cls: type) -> TypeHandler:
    """Django's built-in lazy objects, such as `settings`, are process-wide, and so are shared."""
    is_shared = cls.__module__.startswith("django.") and not issubclass(cls, SimpleLazyObject)
    copy = share_original if is_shared else copies.copy_lazy_object
    return TypeHandler(_snapshot_lazy_object, copy=copy, serialize=cases.serialize_lazy_object)


def _snapshot_request(request: Any) -> dict[str, Any]:
    return snapshot_environ(request.META)


def _snapshot_page(page: Any) -> dict[str, Any]:
    sizes = {"count": vars(page.paginator).get("count"), "per_page": page.paginator.per_page}
    return {"number": page.number, "object_list": page.object_list, **sizes}


def _snapshot_validation_error(error: Any) -> dict[str, Any]:
    state = dict(vars(error))
    if "message" in state:
        del state["error_list"]  # it is `[error]`
    return state


def _snapshot_upload(upload: Any) -> object:
    content_type = getattr(upload, "content_type", None)
    return build_upload_data(upload, upload.name, content_type, upload.file)


def _snapshot_session(session: Any) -> dict[str, Any]:
    return {"data": defer_loading(Copier().copy(session).items)}


def _create_view_handler(cls: type) -> TypeHandler:
    """`get_context_data` includes the view. Its bound methods, such as `head`, are omitted."""
    names = PublicNames(cls, {})

    def snapshot_view(view: Any) -> dict[str, Any]:
        return names.select({k: v for k, v in vars(view).items() if type(v) is not MethodType})

    return TypeHandler(snapshot_view, cls.__name__, has_back_references=True)


def _render_form(form: Any) -> dict[str, Any]:
    html = str(form)
    cleaned_data = [vars(member).get("cleaned_data") for member in getattr(form, "forms", [form])]
    return {"html": html, "cleaned_data": cleaned_data}


def _create_form_handler(cls: type) -> TypeHandler:
    names = PublicNames(cls, {}, _IGNORED_FORM_ATTRIBUTES)

    def snapshot_form(form: Any) -> dict[str, Any]:
        # Rendering a form validates it, which may run a query, so the shadow renders a copy.
        rendered = defer_loading(partial(_render_form, Copier().copy(form)))
        return {**names.select(vars(form).copy()), "rendered": rendered}

    return TypeHandler(snapshot_form, cls.__name__, has_back_references=True)


TYPES: TypeHandlers = {
    "django.Model": rows.create_model_handler,
    "django.QuerySet": TypeHandler(
        rows.snapshot_queryset,
        has_back_references=True,
        copy=copies.copy_queryset,
        serialize=cases.serialize_queryset,
    ),
    "django.RawQuerySet": TypeHandler(rows.snapshot_queryset),
    "django.FieldFile": TypeHandler(
        lambda file: file._file if file and not file._committed else file.name,
        copy=copies.copy_field_file,
    ),
    "django.UploadedFile": TypeHandler(_snapshot_upload, "Upload", copy=copies.copy_upload),
    "django.ContentFile": TypeHandler(_snapshot_upload, "Upload", copy=copies.copy_upload),
    "django.LazyObject": _create_lazy_object_handler,
    "django.Promise": TypeHandler(lambda promise: promise._proxy____cast(), copy=_copy_attributes),
    "django.Page": TypeHandler(_snapshot_page),
    "django.View": _create_view_handler,
    "django.BaseForm": _create_form_handler,
    "django.BaseFormSet": _create_form_handler,
    "django.ErrorDict": TypeHandler(dict),
    "django.ErrorList": TypeHandler(list),
    "django.ValidationError": lambda cls: TypeHandler(_snapshot_validation_error, cls.__name__),
    "django.AnonymousUser": lambda cls: TypeHandler(
        lambda user: vars(user).copy(),
        cls.__name__,
        serialize=lambda *_: {"$django_anonymous": None},
    ),
    "django.HttpResponseBase": TypeHandler(
        responses.snapshot_response, RESPONSE_TYPE_NAME, copy=_copy_attributes
    ),
    "django.HttpRequest": TypeHandler(
        _snapshot_request, "Request", copy=copies.copy_request, serialize=cases.serialize_request
    ),
    "django.SessionBase": TypeHandler(_snapshot_session, "Session", copy=_copy_attributes),
    "django.ResolverMatch": TypeHandler(copy=copies.copy_resolver_match),
    # `fallback_keys` may be a `map`, which the copier would replace with a placeholder.
    "django.Signer": TypeHandler(copy=lambda _, signer: deepcopy(signer)),
    "django.CursorWrapper": TypeHandler(copy=create_placeholder),
    "django.BaseDatabaseWrapper": TypeHandler(
        copy=lambda _, connection: ConnectionProxy(connections, connection.alias)
    ),
    **dict.fromkeys(_SHARED_CLASSES, TypeHandler(copy=share_original)),
    "rest_framework.Response": TypeHandler(responses.snapshot_drf_response, RESPONSE_TYPE_NAME),
    "rest_framework.Request": TypeHandler(
        _snapshot_request,
        "Request",
        copy=copies.copy_drf_request,
        serialize=cases.serialize_drf_request,
    ),
    "rest_framework.Hyperlink": TypeHandler(str.__str__),
    "rest_framework.ReturnDict": TypeHandler(dict),
    "rest_framework.ReturnList": TypeHandler(list),
    "oscar.ProductAttributesContainer": TypeHandler(rows.snapshot_product_attributes),
    "oscar.QuerysetCache": TypeHandler(copy=rows.copy_queryset_cache),
}
READERS = cases.READERS
