"""The caller's CPU overhead of shadowing an order in django-oscar with real servers.

An order charges, writes, mails, caches and queues two tasks. Four processes place one per round:
two that never import the library (the second shows the noise), one whose flow samples nothing,
and one that samples every order. Each result is the median ratio of CPU times within a round.
"""

import os
import random
import subprocess
import sys
import time
from pathlib import Path
from statistics import median

TESTS = Path(__file__).parent.parent / "tests"
sys.path[:0] = [str(TESTS), str(TESTS / "apps")]
ORDER_COUNT = int(os.environ.get("OSCAR_ORDERS", 100))
MODES = "bare", "bare again", "unsampled", "sampled"
WARM_UP_ROUNDS = 5
urlpatterns = []


def place_orders(mode):
    """Place an order for each line of input. Print the seconds of the request, and of the call."""
    from django.apps import apps
    from django.conf import settings
    from django.test import Client
    from django.urls import include, path
    from oscar_shop import wsgi  # noqa: F401 (sets Django up)

    # isort: split
    from oscar_helpers import ADDRESS
    from oscar_shop.checkout import Checkout

    flow, durations = None, []
    if "sampled" in mode:
        from harness import create_flow

        flow = create_flow(100)

    class TimedCheckout(Checkout):
        def handle_place_order_submission(self, request):
            start = time.thread_time()
            response = (
                flow.compare(self.submit_order, self.submit_order) if flow else self.submit_order()
            )
            durations.append(time.thread_time() - start)
            return response

        def submit_order(self):
            return self.submit(**self.build_submission())

    shop = include(apps.get_app_config("oscar").urls[0])
    urlpatterns.extend([path("checkout/preview/", TimedCheckout.as_view()), path("", shop)])
    settings.ROOT_URLCONF = __name__
    client = Client()
    client.force_login(apps.get_model("auth.User").objects.get(username="shopper"))
    for number, _ in enumerate(sys.stdin):
        if mode == "unsampled" and number == 1:  # the first shadow has installed every guard
            flow.percentage = 0.0001
        client.post("/basket/add/1/", {"quantity": 2})
        client.post("/checkout/shipping-address/", ADDRESS)
        client.get("/checkout/shipping-method/")
        start = time.thread_time()
        response = client.post("/checkout/preview/", {"action": "place_order"})
        request_time = time.thread_time() - start
        assert "thank-you" in response.url
        assert not flow or flow.wait()
        assert mode != "sampled" or flow.stats.match + flow.stats.ignored == number + 1
        print(request_time, durations[-1], flush=True)


def main():
    from databases import run_postgresql, run_redis
    from harness import describe_machine
    from oscar_helpers import start_services

    times = {mode: [] for mode in MODES}
    with (
        run_postgresql() as database,
        run_redis() as broker,
        start_services(database, broker) as shop,
    ):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        env = {**os.environ, **shop.env, "PYTHONHASHSEED": "0"}
        workers = {
            mode: subprocess.Popen([sys.executable, __file__, mode], env=env, **pipes)
            for mode in MODES
        }
        for round_index in range(WARM_UP_ROUNDS + ORDER_COUNT):
            for mode in random.Random(round_index).sample(MODES, len(MODES)):
                print(file=workers[mode].stdin, flush=True)
                times[mode].append([*map(float, workers[mode].stdout.readline().split())])
        for worker in workers.values():
            worker.communicate()
    print(f"{ORDER_COUNT} orders each; {describe_machine()}")
    print(f"{'':10} {'the request':>17} {'the compared call':>18}")
    for mode, durations in times.items():
        pairs = list(zip(durations, times["bare"], strict=True))[WARM_UP_ROUNDS:]
        cells = [
            f"{median(measured[index] for measured, _ in pairs) * 1000:7.2f} ms "
            f"{median(measured[index] / baseline[index] for measured, baseline in pairs):.3f}x"
            for index in (0, 1)
        ]
        print(f"{mode:10}", "  ".join(cells))


if __name__ == "__main__":
    place_orders(sys.argv[1]) if sys.argv[1:] else main()
