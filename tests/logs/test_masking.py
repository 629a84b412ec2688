"""Which keys are logged. Applications run in a subprocess, to exclude the tests' source."""

import dataclasses
import json
import random
import string
import threading
import types

import pytest
from faker import Faker
from faker.providers.person.en_US import Provider
from support import ROOT, compare_values, run_python

from shadowflow._logs.masking import Masker
from shadowflow._logs.source_names import source_names
from shadowflow._values.paths import WRITES_ROOT
from shadowflow._values.rules import NO_RULES, Rules

SHOP_SOURCE = """
import json, sys
import django
from django.conf import settings
from oscar import INSTALLED_APPS, defaults

settings.configure(
    INSTALLED_APPS=[*INSTALLED_APPS, "rest_framework"],
    HAYSTACK_CONNECTIONS={"default": {"ENGINE": "haystack.backends.simple_backend.SimpleEngine"}},
    **{name: value for name, value in vars(defaults).items() if name.startswith("OSCAR")},
)
django.setup()

from django.apps import apps
from rest_framework import serializers
from shadowflow import ShadowFlow

class Serializer(serializers.ModelSerializer):
    class Meta:
        model, fields = apps.get_model("order.Order"), "__all__"

comparisons = []
flow = ShadowFlow("keys", 100, hooks=[comparisons.append], max_concurrent=10_000)

def get_logged_keys(keys):
    comparisons.clear()
    for start in range(0, len(keys), 20):
        flow.compare(*(lambda n=n: dict.fromkeys(keys[start : start + 20], n) for n in (1, 2)))
        flow.compare(lambda: {keys[start]: iter("")}, int)
        assert flow.wait()
    assert len(comparisons) == 2 * len(range(0, len(keys), 20))
    text = " ".join(f"{' '.join(item.paths)} {item.reason} " for item in comparisons)
    return [key for key in keys if f".{key} " in text or f'"{key}"' in text]

keys_by_kind = json.loads(open(sys.argv[1]).read())
keys_by_kind["serializer"] = list(Serializer().fields)
print(json.dumps({kind: [keys, get_logged_keys(keys)] for kind, keys in keys_by_kind.items()}))
"""
OSCAR_FIELDS = ["total_incl_tax", "num_in_stock", "is_available_to_buy", "basket", "results"]


def generate_codes(count, alphabet=string.ascii_uppercase):
    rng = random.Random(count)
    return ["".join(rng.choices(alphabet, k=rng.choice((6, 8, 10)))) for _ in range(count)]


def test_personal_keys_are_masked_and_model_fields_are_logged(tmp_path):
    fake = Faker()
    fake.seed_instance(1)
    content = {
        "surnames": list(Provider.last_names)[:500],
        "users": ["admin", *(fake.user_name() for _ in range(499))],
        "slugs": [fake.slug() for _ in range(500)],
        "codes": generate_codes(500),
    }
    (keys_file := tmp_path / "keys.json").write_text(json.dumps({**content, "oscar": OSCAR_FIELDS}))
    (app := tmp_path / "shop.py").write_text(SHOP_SOURCE)
    source = "import shadowflow; shadowflow.configure(cpu_budget=None); import shop"
    process = run_python(source, keys_file, cwd=app.parent, env={"PYTHONPATH": str(ROOT)})
    output = json.loads(process.stdout)
    assert {kind: output[kind][1] for kind in content} == {kind: [] for kind in content}
    assert not any(f".{name}" in process.stderr for name in content["surnames"])
    for all_keys, logged_keys in output["oscar"], output["serializer"]:
        assert logged_keys == all_keys


def test_names_from_application_source_are_logged(tmp_path):
    (tmp_path / "late.py").write_text(
        'import json\nCOLUMNS = ["gross_kg"]\nSQL = "SELECT tare_kg FROM loads"\n'
        'class Walker: "Made for young people"\n'
        "USERS = json.loads('{\"jane_doe\": 1}')"
    )
    source = """
        import sys
        from shadowflow import ShadowFlow
        from shadowflow.testing import run_suite

        def print_paths():
            flow = ShadowFlow("f", 0, ignore=["..by_rule.x"])
            [comparison] = run_suite(flow, dict.fromkeys, lambda _: {}, [sys.argv[1:]])
            print(*comparison.paths)

        print_paths()
        import late
        print_paths()
    """
    keys = "jane_doe young Walker admin by_rule gross_kg grossKg tare_kg".split()  # noqa: SIM905
    process = run_python(source, *keys, cwd=tmp_path, env={"PYTHONPATH": str(ROOT)})
    assert process.stdout.splitlines() == [
        "$.* $.by_rule",
        "$.* $.by_rule $.grossKg $.gross_kg $.tare_kg",
    ]


def test_declared_fields_are_logged_and_dynamic_attributes_are_masked():
    field, name = generate_codes(1)[0], "owknoko"[::-1]
    Row = dataclasses.make_dataclass("Row", [field])
    assert compare_values(Row(1), Row(2)).paths == (f"$.{field}",)
    rows = [types.SimpleNamespace(**{name: n}) for n in (1, 2)]
    assert compare_values(*rows).paths == ("$.*",)


def test_sql_tables_and_columns_are_logged_and_nested_keys_are_masked():
    table, column, key = generate_codes(3)
    path = (WRITES_ROOT, "sql", table, 0, "values", column, key)
    assert Masker(NO_RULES, trusts_keys=False)(path) == f"@.sql.{table}[0].values.{column}.*"
    assert Masker(Rules(), trusts_keys=False)(path[1:]) == "$.sql.*[0].values.*.*"


@pytest.mark.parametrize(
    "alphabet", [string.ascii_uppercase, string.ascii_lowercase, string.ascii_letters]
)
def test_plaintext_paths_masks_most_random_codes(alphabet):
    masker = Masker(NO_RULES, trusts_keys=True)
    assert sum(masker((code,)) != "$.*" for code in generate_codes(1000, alphabet)) < 60
    for word in "FREIGHT depth little majority shipmentWeight dock_code Okonkwo".split():  # noqa: SIM905
        assert masker((word,)) == f"$.{word}"


def test_source_is_not_indexed_on_caller_thread(create_flow, monkeypatch):
    threads = []
    monkeypatch.setattr(source_names, "_indexed_counts", None)
    monkeypatch.setattr(
        source_names, "_index_modules", lambda: threads.append(threading.current_thread())
    )
    flow = create_flow()
    flow.compare(lambda: {"owknoko"[::-1]: iter("")}, int)
    assert flow.line["reason"].endswith("at $.*")
    assert threads
    assert threading.current_thread() not in threads
