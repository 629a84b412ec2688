"""What recording adds to a client's call, in CPU time on the caller's thread.

Integrations patch their clients process-wide, so each mode has a separate process. The processes
run interleaved, so noise affects them equally. The servers are real, on loopback.
"""

import multiprocessing
import os
import smtplib
import sys
import tempfile
import time
import urllib.request
from contextlib import ExitStack
from operator import truediv
from pathlib import Path
from statistics import median

import celery
import django
import httpx
import redis
import requests
import vcr
from django.conf import settings
from django.core import mail
from django.core.cache import cache
from harness import create_flow, create_orders, describe_machine

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
import databases
import loopback

CLIENT_CALL_COUNT = 10  # per call of a flow
ROUND_COUNT = 11


def create_cases(url, redis_url, smtp_port):
    settings.configure(
        CACHES={
            "default": {
                "BACKEND": "django.core.cache.backends.redis.RedisCache",
                "LOCATION": redis_url,
            }
        },
        EMAIL_HOST="127.0.0.1",
        EMAIL_PORT=smtp_port,
    )
    django.setup()
    session, client, store = requests.Session(), httpx.Client(), redis.from_url(redis_url)
    app, smtp = celery.Celery(broker=redis_url, fixups=[]), smtplib.SMTP("127.0.0.1", smtp_port)
    small, large, text = create_orders(200), create_orders(100_000), "A line of text.\n" * 6000
    store.mset({"small": "x" * 100, "large": "x" * 1_000_000})
    cache.set_many({"small": small, "large": large})

    def run_pipeline(count):
        pipe = store.pipeline()
        for number in range(count):
            pipe.set(f"key {number}", number)
        pipe.execute()

    def send_mail(body):
        mail.send_mail("Hello", body, "a@example.com", ["b@example.com"])

    return {
        "requests, GET": lambda: session.get(url).content,
        "requests, GET 1 MB": lambda: session.get(f"{url}/large").content,
        "requests, POST 100 KB": lambda: session.post(url, text).content,
        "httpx, GET": lambda: client.get(url).content,
        "httpx, GET 1 MB": lambda: client.get(f"{url}/large").content,
        "urllib, GET": lambda: urllib.request.urlopen(url).read(),
        "urllib, GET 1 MB": lambda: urllib.request.urlopen(f"{url}/large").read(),
        "Redis, GET": lambda: store.get("small"),
        "Redis, GET 1 MB": lambda: store.get("large"),
        "Redis, pipeline of 100": lambda: run_pipeline(100),
        "cache on Redis, get": lambda: cache.get("small"),
        "cache on Redis, get 100 KB": lambda: cache.get("large"),
        "smtplib": lambda: smtp.sendmail("a@example.com", "b@example.com", "Subject: a\n\nb"),
        "Django mail": lambda: send_mail("Hello"),
        "Django mail, 100 KB": lambda: send_mail(text),
        "Celery": lambda: app.send_task("work", [small]),
        "Celery, 100 KB": lambda: app.send_task("work", [large]),
    }


def run_worker(mode, pipe, *servers):
    """For each case name received on `pipe`, send back its microseconds per call.

    The second value includes the opening and saving of vcrpy's cassette.
    """
    cases = create_cases(*servers)
    flow = {"unsampled": lambda: create_flow(0), "sampled": create_flow}.get(mode, lambda: None)()
    pipe.send(list(cases))
    for name in iter(pipe.recv, None):

        def current(call=cases[name]):
            for _ in range(CLIENT_CALL_COUNT):
                call()

        cassette_start = time.thread_time()
        with ExitStack() as stack:
            if mode == "vcrpy":
                directory = stack.enter_context(tempfile.TemporaryDirectory())
                stack.enter_context(
                    vcr.use_cassette(f"{directory}/cassette.yaml", record_mode="all")
                )
            durations = []
            for _ in range(3):
                start = time.thread_time()
                flow.compare(current, int) if flow else current()
                durations.append(time.thread_time() - start)
                if flow:
                    flow.wait()
        total_time = (time.thread_time() - cassette_start) / len(durations)
        pipe.send((min(durations) / CLIENT_CALL_COUNT * 1e6, total_time / CLIENT_CALL_COUNT * 1e6))


def main():
    # Otherwise the time of a large body depends on when glibc last released memory.
    os.environ["MALLOC_MMAP_THRESHOLD_"] = os.environ["MALLOC_TRIM_THRESHOLD_"] = str(2**25)
    with (
        databases.run_redis() as redis_url,
        loopback.run_http_server() as server,
        loopback.run_smtp_server() as mailbox,
    ):
        spawn, pipes = multiprocessing.get_context("spawn"), {}
        for mode in "alone", "unsampled", "sampled", "vcrpy":
            pipes[mode], worker_pipe = spawn.Pipe()
            arguments = mode, worker_pipe, server.url, redis_url, mailbox.port
            spawn.Process(target=run_worker, args=arguments, daemon=True).start()
        names = [pipe.recv() for pipe in pipes.values()][0]  # noqa: RUF015
        print(
            describe_machine(),
            "\n\n| call | alone, µs | unsampled | sampled | vcrpy, in memory | vcrpy, saved |",
        )
        print("|---" * 6 + "|")
        for name in names:
            is_http = name.startswith(("requests", "httpx", "urllib"))
            times = {mode: [] for mode in pipes if is_http or mode != "vcrpy"}
            for _ in range(ROUND_COUNT):
                for mode, samples in times.items():
                    pipes[mode].send(name)
                    samples.append(pipes[mode].recv())
                server.received.clear()
                mailbox.received.clear()
            baseline, *others = [
                [call_time for call_time, _ in samples] for samples in times.values()
            ]
            others += [[total_time for _, total_time in times["vcrpy"]]] if is_http else []
            ratios = [
                f"{median(map(truediv, samples, baseline, strict=False)):.2f}x"
                for samples in others
            ]
            ratios += [] if is_http else ["", ""]
            print(f"| {name} | {median(baseline):,.0f} | {' | '.join(ratios)} |", flush=True)
        for pipe in pipes.values():
            pipe.send(None)


if __name__ == "__main__":
    main()
