"""Installs each integration as soon as the application imports its library.

While any integration is in a failed state, no shadow runs.
"""

import sys
from functools import partial
from importlib import import_module

from wrapt import register_post_import_hook

from .._context import ExecutionContext, running_shadows, use_context
from .._errors import raise_if_interrupt
from .._recording.guards.audit import install_audit_hook
from .._recording.guards.monitor import monitor
from .._settings import settings
from .._values.registry import registry
from .base import Integration, IntegrationError, Isolation

# For each integration: the module whose import loads it, and the module with its `INTEGRATION`.
# A module that serves several libraries has `create_integration(library)` instead.
# Shadows enter the isolations in this order.
INTEGRATIONS = {
    "stdlib": ("threading", "stdlib"),
    "cachelib": ("cachelib", "cache.cachelib"),
    "celery.tasks": ("celery", "celery.tasks"),
    "cookiejar": ("http.cookiejar", "http.cookies"),
    "django.cache": ("django.core.cache", "cache.django"),
    "django.mail": ("django.core.mail", "mail.django"),
    "django.storage": ("django.core.files.storage", "django.storage"),
    "django.tasks": ("django.tasks", "django.tasks"),
    "files": ("threading", "files.patches"),
    "httpx": ("httpx", "http.httpx"),
    "httpx2": ("httpx2", "http.httpx"),
    "limits": ("limits", "limits"),
    "redis": ("redis", "redis.client"),
    "requests": ("requests", "http.requests"),
    "signing": ("threading", "signing"),
    "smtplib": ("smtplib", "mail.smtplib"),
    "sql": ("threading", "sql.drivers"),
    "urllib": ("urllib.request", "http.urllib"),
    "urllib3": ("urllib3", "http.urllib3"),
    "opentelemetry": ("opentelemetry.trace", "tracing.opentelemetry"),
    "sentry": ("sentry_sdk", "tracing.sentry"),
    "ddtrace": ("ddtrace", "tracing.ddtrace"),
    "celery": ("celery._state", "celery.isolation"),
    "django": ("django", "django.isolation"),
    "sqlalchemy": ("sqlalchemy", "sqlalchemy.isolation"),
    "flask": ("flask", "flask.isolation"),
}
OPTIONAL_NAMES = ("celery", "ddtrace", "django", "flask", "opentelemetry", "sentry", "sqlalchemy")
"""The integrations that `configure(integrations=...)` selects from."""


def _is_selected(name: str) -> bool:
    selected = settings.integrations
    return selected is None or name in selected or name not in OPTIONAL_NAMES


def _is_imported(module_name: str) -> bool:
    """A namespace package or a test's stub has no code to guard."""
    has_file = getattr(sys.modules.get(module_name), "__file__", None) is not None
    return has_file or module_name == "builtins"


def _is_being_imported(module_name: str) -> bool:
    spec = getattr(sys.modules.get(module_name), "__spec__", None)
    return getattr(spec, "_initializing", False)


def import_integration(name: str) -> Integration:
    library, module_name = INTEGRATIONS[name]
    module = import_module(f".{module_name}", __package__)
    create = getattr(module, "create_integration", None)
    integration: Integration = create(import_module(library)) if create else module.INTEGRATION
    return integration


def _describe_failure(name: str, error: Exception) -> str:
    is_safe = type(error) in (IntegrationError, ImportError, ModuleNotFoundError)
    cause = str(error)[:300] if is_safe else f"{type(error).__name__} was raised"
    remedy = "install a supported version of the library"
    if name in OPTIONAL_NAMES:
        remedy += ", or omit it from shadowflow.configure(integrations=[...]) if no shadow uses it"
    return f"the {name} integration cannot start, so no shadow runs: {cause}; {remedy}"


class Loader:
    """Tracks which integrations are installed, and which have failed.

    Attributes:
        isolations: Those of the installed integrations. It is replaced whenever it changes.
        failures: The reason for each failed integration, which is retried at the next sampled call.
    """

    def __init__(self) -> None:
        self.isolations: tuple[type[Isolation], ...] = ()
        self.failures: dict[str, str] = {}
        self._installed: dict[str, Integration] = {}
        self._pending: set[tuple[str, str]] = set()  # an integration, and a module that it awaits
        self._watched: set[tuple[str, str]] = set()
        self._module_count = 0
        self.is_started = False

    def install_all(self) -> None:
        """Install the selected integrations, now or when their libraries are imported.

        One that is no longer selected loses its isolations. It keeps its patches unless it has
        failed, since admitted shadows depend on them.
        """
        for name, (library, _) in INTEGRATIONS.items():
            if _is_selected(name):
                self._watch_module(name, library)
            elif name in self.failures:
                self._uninstall(name)
        self._update_isolations()
        registry.load_handlers("builtins")  # or the first sampled call would pay for the import
        self._module_count, self.is_started = 0, True

    def find_failure(self) -> str | None:
        """Before a shadow: install what is pending, and return the reason for any failure."""
        # Another import hook, or an assignment to `sys.modules`, can bypass the post-import hooks.
        if not self.failures and len(sys.modules) == self._module_count:
            return None
        if not self.is_started:
            self.install_all()
        install_audit_hook()
        module_count = len(sys.modules)
        for name, module_name in self._pending.copy():
            if _is_being_imported(module_name):  # waiting for that would block the caller
                module_count = 0
            else:
                self._install(name, module_name)
        self._module_count = module_count
        return self.get_failure()

    def get_failure(self) -> str | None:
        return next(iter(self.failures.copy().values()), None)

    def _watch_module(self, name: str, module_name: str) -> None:
        if (name, module_name) not in self._watched:
            self._watched.add((name, module_name))
            self._pending.add((name, module_name))
            register_post_import_hook(partial(self._install, name, module_name), module_name)
            if _is_being_imported(module_name):  # the hook ran too early; `find_failure` retries
                self.failures.pop(name, None)
                self._module_count = 0

    def _install(self, name: str, module_name: str, _module: object = None) -> None:
        is_pending = (name, module_name) in self._pending and _is_selected(name)
        if not (is_pending and _is_imported(module_name)):
            return
        try:
            with use_context(ExecutionContext()):  # the import may be part of a sampled call
                integration = self._installed.get(name) or self._load(name)
                integration.install(module_name)
        except Exception as error:
            self.failures[name] = _describe_failure(name, error)
            _stop_running_shadows(module_name.partition(".")[0])
            raise_if_interrupt(error)
            return
        self._pending.discard((name, module_name))
        for required_module in integration.get_module_names():
            self._watch_module(name, required_module)
        if not any(key == name and _is_imported(module) for key, module in self._pending.copy()):
            self.failures.pop(name, None)

    def _load(self, name: str) -> Integration:
        integration = import_integration(name)
        self._installed[name] = integration
        self._update_isolations()
        return integration

    def _uninstall(self, name: str) -> None:
        keys = {key for key in self._watched if key[0] == name}
        self._watched -= keys
        self._pending -= keys
        self.failures.pop(name, None)
        if integration := self._installed.pop(name, None):
            integration.uninstall()

    def _update_isolations(self) -> None:
        names = [name for name in INTEGRATIONS if name in self._installed and _is_selected(name)]
        self.isolations = tuple(cls for name in names for cls in self._installed[name].isolations)


loader = Loader()


def _stop_running_shadows(package: str) -> None:
    """Drop the running shadows, and stop each before it calls into the unguarded `package`.

    Raising from the import hook instead would leave the package half imported for live code.
    """
    if shadows := running_shadows.copy():
        for shadow in shadows:
            shadow.drop_reason = "internal"
        monitor.stop_before(package)
