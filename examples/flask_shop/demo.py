"""Serves the shop and a payment service on loopback, then reads its log and replays its corpus."""

import json
import logging
import os
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import requests
from pricing import create_sample_carts
from werkzeug import Request, Response
from werkzeug.serving import make_server

from shadowflow import configure

output_directory = Path(sys.argv[1] if len(sys.argv) > 1 else "build/demo").resolve()


def run_cli(*args, expected_status=0):
    print(f"\n$ shadowflow {' '.join(args)}", flush=True)
    command = [sys.executable, "-m", "shadowflow", *args]
    import_paths = [str(Path(__file__).resolve().parent), os.environ.get("PYTHONPATH", "")]
    env = os.environ | {"PYTHONPATH": os.pathsep.join(import_paths)}
    status = subprocess.run(command, cwd=output_directory, env=env).returncode
    if status != expected_status:
        sys.exit(f"shadowflow exited with {status}, not {expected_status}")


charges = []


@Request.application
def payment_service(request):
    charges.append(request.json["cents"])
    return Response(json.dumps({"receipt": f"r{len(charges)}"}), mimetype="application/json")


def start_server(app):
    server = make_server("127.0.0.1", 0, app)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return f"http://127.0.0.1:{server.server_port}"


def main():
    output_directory.mkdir(parents=True, exist_ok=True)
    (output_directory / "shop.db").unlink(missing_ok=True)
    shutil.rmtree(output_directory / "corpus", ignore_errors=True)
    if not (output_directory / "demo.pem").exists():
        run_cli("keygen", "demo")
    os.environ["SHOP_PUBLIC_KEY"] = str(output_directory / "demo.pub.pem")
    os.environ["SHOP_CORPUS"] = str(output_directory / "corpus")
    os.environ["SHOP_DATABASE"] = f"sqlite:///{output_directory}/shop.db"
    os.environ["SHOP_PAYMENTS"] = start_server(payment_service) + "/charges"
    logging.basicConfig(filename=output_directory / "shop.log", filemode="w", format="%(message)s")
    configure(cpu_budget=None)  # so that no call of a burst is dropped

    from shop import Order, app, db, flow

    with app.app_context():
        db.create_all()
    url = start_server(app) + "/checkout"

    def submit_checkout(cart):
        requests.post(url, json=cart, timeout=10).raise_for_status()
        flow.wait()

    carts = create_sample_carts()
    submit_checkout(first_cart := carts.pop(50))
    print(f"\nOne checkout of {first_cart}. The payment service was charged: {charges}")
    run_cli("decrypt", "--key", "demo.pem", "shop.log")

    for cart in carts:
        submit_checkout(cart)
    with app.app_context():
        order_count = Order.query.count()
    print(f"\nAfter {len(carts) + 1} checkouts: {len(charges)} charges, {order_count} orders.")
    run_cli("report", "--key", "demo.pem", "--html", "report.html", "shop.log")
    print(f"The same report as a page: {output_directory}/report.html")

    print("\nThe shop also stored a corpus. Another process replays it, without the database.")
    (output_directory / "shop.db").unlink()
    targets = "--app", "shop:app", "--function", "shop:new_place_order"
    run_cli("replay", "corpus", "--key", "demo.pem", *targets, expected_status=1)
    print(f"After the replay: still {len(charges)} charges.")


if __name__ == "__main__":
    main()
