"""Measures `shadowflow replay` on a Flask request: CPU per case, `--jobs` scaling and memory.

Usage: corpus.py [CASE_COUNT], the size of the largest corpus; 100,000 by default.
"""

import os
import sqlite3
import subprocess
import sys
import time
from contextlib import chdir
from itertools import cycle, islice
from pathlib import Path
from tempfile import TemporaryDirectory

from harness import create_flow, describe_machine
from werkzeug.test import create_environ, run_wsgi_app

from shadowflow import PublicKeyEncryptionService
from shadowflow._experiment.corpus_files import CorpusWriter, read_corpus
from shadowflow.wsgi import ShadowMiddleware

# `ru_maxrss` would include the memory of the parent process, so this reads Linux's `VmHWM`.
MEASURED_MAIN = """
import time
from shadowflow.cli import main
assert main() == 0
print(time.process_time(), open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
"""
APPLICATION = """
import os
from flask import Flask
from flask_sqlalchemy import SQLAlchemy

app = Flask(__name__)
app.config["SQLALCHEMY_DATABASE_URI"] = f"sqlite:///{os.getcwd()}/shop.db"
db = SQLAlchemy(app)
page = app.jinja_env.from_string(
    "<ul>{% for item in items %}<li>{{ item.name }}: {{ item.cents }}</li>{% endfor %}</ul>"
)

class Item(db.Model):
    id = db.Column(db.Integer, primary_key=True)
    name = db.Column(db.String)
    cents = db.Column(db.Integer)

@app.get("/items/<int:number>")
def list_items(number):
    first = db.get_or_404(Item, number)
    return page.render(items=Item.query.filter(Item.id >= first.id).limit(50).all())
"""
SCHEMA = """
create table item (id integer primary key, name text, cents integer);
with recursive numbers (n) as (select 1 union all select n + 1 from numbers where n < 100)
insert into item select n, 'item ' || n, n * 7 from numbers;
"""


def measure_request(app, request_count):
    """Return the CPU seconds of one request."""
    environs = [create_environ(f"/items/{index % 20 + 1}") for index in range(request_count)]
    start = time.process_time()
    for environ in environs:
        assert run_wsgi_app(app, environ, buffered=True)[1] == "200 OK"
    return (time.process_time() - start) / request_count


def measure_replay(directory, job_count=1):
    """Return wall seconds, CPU seconds and peak memory in MiB."""
    options = ["--key", "shop.pem", "--app", "shop:app", "--jobs", str(job_count)]
    start = time.perf_counter()
    output = subprocess.check_output(
        [sys.executable, "-c", MEASURED_MAIN, "replay", directory, *options]
    )
    cpu_seconds, peak_kib = map(float, output.split()[-2:])
    return time.perf_counter() - start, cpu_seconds, peak_kib / 1024


def main():
    large_count = int(sys.argv[1]) if len(sys.argv) > 1 else 100_000
    small_count = large_count // 10
    Path("shop.py").write_text(APPLICATION)
    sqlite3.connect("shop.db").executescript(SCHEMA).connection.close()
    subprocess.check_output([sys.executable, "-m", "shadowflow", "keygen", "shop"])
    sys.path.insert(0, os.getcwd())
    from shop import app

    request_seconds = min(measure_request(app, 500) for _ in range(3))
    encryption = PublicKeyEncryptionService(Path("shop.pub.pem"))
    flow = create_flow(encryption=encryption, corpus="recorded")
    with app.app_context():  # so that the next connection is a recorded one
        app.extensions["sqlalchemy"].engine.dispose()
    measure_request(ShadowMiddleware(flow, app), 20)
    flow.wait()
    os.unlink("shop.db")
    records = list(read_corpus(Path("recorded"), [Path("shop.pem")], print))
    print(describe_machine())
    measurements = []
    for case_count in small_count, large_count:
        writer = CorpusWriter(Path(f"corpus-{case_count}"), encryption, 2**30)
        assert all(map(writer.write, islice(cycle(records), case_count)))
        wall_seconds, cpu_seconds, peak_mib = measure_replay(f"corpus-{case_count}")
        measurements.append(cpu_seconds)
        print(f"{case_count:,} cases: {wall_seconds:.1f} s, peak memory {peak_mib:.0f} MiB")
    case_seconds = (measurements[1] - measurements[0]) / (large_count - small_count)
    print(f"CPU for a request: application {request_seconds * 1000:.2f} ms,", end=" ")
    print(f"replay {case_seconds * 1000:.2f} ms ({case_seconds / request_seconds:.2f}x)")
    job_count = os.process_cpu_count()
    parallel_seconds = measure_replay(f"corpus-{large_count}", job_count)[0]
    print(f"--jobs {job_count}: {parallel_seconds:.1f} s ({wall_seconds / parallel_seconds:.2f}x)")


if __name__ == "__main__":
    with TemporaryDirectory() as working_directory, chdir(working_directory):
        main()
