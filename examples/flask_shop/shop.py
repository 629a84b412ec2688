"""A Flask shop whose checkout charges a card and saves an order, shadowed by its rewrite.

SHOP_PUBLIC_KEY names the key's file, SHOP_DATABASE the database, and SHOP_PAYMENTS the service.
SHOP_CORPUS, if set, is a directory in which the checkouts are also stored.
"""

import atexit
import os
from datetime import UTC, datetime
from pathlib import Path

import requests
from flask import Flask, request
from flask_sqlalchemy import SQLAlchemy
from pricing import legacy_quote, quote_m1

from shadowflow import PublicKeyEncryptionService, ShadowFlow

app = Flask(__name__)
app.config["SQLALCHEMY_DATABASE_URI"] = os.environ["SHOP_DATABASE"]
db = SQLAlchemy(app)
flow = ShadowFlow(
    "checkout",
    percentage=100,
    milestone="m1",
    encryption=PublicKeyEncryptionService(Path(os.environ["SHOP_PUBLIC_KEY"])),
    capture_inputs=True,
    corpus=os.environ.get("SHOP_CORPUS"),
)
atexit.register(flow.wait)


class Order(db.Model):
    __tablename__ = "orders"
    id = db.Column(db.Integer, primary_key=True)
    cents = db.Column(db.Integer)
    receipt = db.Column(db.String(40))
    placed_at = db.Column(db.DateTime)


def _charge_and_save_order(quote):
    cents = int(quote["total"] * 100)
    charge = requests.post(os.environ["SHOP_PAYMENTS"], json={"cents": cents}, timeout=10).json()
    order = Order(cents=cents, receipt=charge["receipt"], placed_at=datetime.now(UTC))
    db.session.add(order)
    db.session.commit()
    return {"order": order.id}


def place_order(cart):
    return _charge_and_save_order(legacy_quote(cart))


def new_place_order(cart):
    return _charge_and_save_order(quote_m1(cart))


@app.post("/checkout")
def checkout():
    return flow.compare(place_order, new_place_order, request.get_json())
