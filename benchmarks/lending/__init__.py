"""A lending library's database code, and rewrites of it, for the accuracy benchmark."""

from dataclasses import dataclass

import django
from django.conf import settings

settings.configure(
    DATABASES={"default": {"ENGINE": "django.db.backends.sqlite3"}}, INSTALLED_APPS=[__name__]
)
django.setup()


@dataclass
class Rewrite:
    """A subclass defines `run_current`, `run_candidate`, and `defect`.

    `run_candidate` is equivalent to `run_current` on the seed rows, unless `has_defect` is set.
    Then it has the fault that `defect` describes.
    """

    has_defect: bool

    def __str__(self):
        return f"{type(self).__name__} ({self.defect if self.has_defect else 'correct'})"
