"""A Flask application with Prometheus metrics in multiprocess mode."""

import os

import sqlalchemy
from flask import Flask
from prometheus_client import CollectorRegistry, generate_latest, multiprocess

import shadowflow
from shadowflow.integrations.prometheus import instrument

instrument()
instrument()
shadowflow.configure(db_connections=0)
app = Flask(__name__)
flow = shadowflow.ShadowFlow("f", 100, milestone="m1")
CANDIDATES = {
    "same": int,
    "other": str,
    "db": lambda: sqlalchemy.create_engine("sqlite://").connect(),
}


@app.get("/<kind>")
def view(kind):
    flow.compare(int, CANDIDATES[kind])
    return str(os.getpid())


@app.get("/metrics")
def metrics():
    registry = CollectorRegistry()
    multiprocess.MultiProcessCollector(registry)
    return generate_latest(registry)
