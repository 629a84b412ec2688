"""The threads that a function starts are part of its recording, or of its shadow."""

import queue
import threading
import uuid
from concurrent.futures import InterpreterPoolExecutor, ThreadPoolExecutor

import pytest
from support import create_module, run_python, wait_until

from shadowflow import effects, in_shadow
from shadowflow._context import get_context
from shadowflow._recording.threads import _ShadowExecutors

sent = []
POOL = ThreadPoolExecutor(1)


@effects.writes
def send_text(text):
    sent.append(text)


def send_in_thread(text):
    threading.Thread(target=send_text, args=[text]).start()


def send_in_shared_pool(text):
    POOL.submit(send_text, text)


def send_in_new_pool(text):
    with ThreadPoolExecutor(2) as pool:
        pool.submit(send_in_thread, text)


@pytest.mark.parametrize("start", [send_in_thread, send_in_shared_pool, send_in_new_pool])
def test_write_on_another_thread_is_compared_and_happens_once(create_flow, start):
    flow = create_flow()
    sent.clear()
    for text in ("a", "b"):
        flow.compare(lambda: start("a"), lambda text=text: start(text))
        assert flow.wait()
    assert [comparison.paths for comparison in flow.comparisons] == [
        (),
        ("@.calls.send_text[0].text",),
    ]
    assert sent == ["a", "a"]


def test_shadow_neither_occupies_nor_shuts_down_a_live_executor(create_flow):
    def candidate():
        is_in_shadow = POOL.submit(in_shadow).result()
        POOL.submit(flow.hang)
        POOL.shutdown(wait=False)
        return is_in_shadow

    flow = create_flow()
    flow.compare(lambda: True, candidate)
    assert flow.outcomes == ["match"]
    assert POOL.submit(in_shadow).result(30) is False


OUTBOX = """
import functools, queue, threading
from multiprocessing.pool import ThreadPool

class Outbox:
    def __init__(self):
        self.items = queue.Queue()
        threading.Thread(target=self.consume_items).start()

    def consume_items(self):
        while text := self.items.get():
            send_text(text)
            self.items.task_done()

def get_cached_outbox(cache=functools.cache(Outbox)):
    return cache()

outbox = pool = None

def get_global_outbox():
    global outbox
    if outbox is None:
        outbox = Outbox()
    return outbox

def get_pool():
    global pool
    pool = pool or ThreadPool(2)
    return pool

@functools.cache
def get_price(product):
    thread = threading.Thread(target=send_text, args=[product], daemon=True)
    thread.start()
    thread.join()
"""


@pytest.mark.parametrize("getter", ["get_cached_outbox", "get_global_outbox"])
def test_worker_that_a_shadow_initializes_runs_only_live_items(create_flow, getter):
    get_outbox = getattr(create_module(OUTBOX, send_text=send_text), getter)
    flow = create_flow()
    sent.clear()
    flow.compare(lambda: None, lambda: get_outbox().items.put("shadow"))
    assert "Queue that it did not create" in flow.line["reason"]
    get_outbox().items.put("live")
    get_outbox().items.join()
    get_outbox().items.put(None)
    assert sent == ["live"]


def test_thread_pool_that_a_shadow_initializes_runs_live_tasks(create_flow):
    flow, module = create_flow(), create_module(OUTBOX)
    sent.clear()
    flow.compare(lambda: True, lambda: bool(module.get_pool()))
    assert flow.outcomes == ["match"]
    with module.get_pool() as pool:
        pool.map(send_text, ["live"])
    assert sent == ["live"]


def test_thread_for_one_task_of_a_memoized_function_stays_in_the_shadow(create_flow):
    flow, module = create_flow(), create_module(OUTBOX, send_text=send_text)
    sent.clear()
    flow.compare(lambda: None, lambda: module.get_price("tea"))
    assert (flow.line["paths"], sent) == (["@.calls.send_text[0]"], [])


def test_shadow_may_use_its_own_queue_and_workers(create_flow):
    def send_all():
        def consume_items():
            while True:
                send_text(items.get())
                items.task_done()

        items = queue.Queue()
        threading.Thread(target=consume_items, daemon=True).start()
        for text in "ab":
            items.put(text)
        items.join()

    flow = create_flow()
    sent.clear()
    flow.compare(send_all, send_all)
    assert (flow.outcomes, sent) == (["match"], ["a", "b"])


def test_shadow_threads_neither_block_exit_nor_print_errors():
    process = run_python("""
        import threading, time, shadowflow
        from concurrent.futures import ThreadPoolExecutor

        def candidate():
            threading.Thread(target=time.sleep, args=[1000], daemon=False).start()
            threading.Thread(target=int, args=["secret"]).start()
            ThreadPoolExecutor().submit(time.sleep, 1000)

        flow = shadowflow.ShadowFlow("f", 100)
        flow.compare(lambda: None, candidate)
        assert flow.wait() and flow.stats.match == 1
    """)
    assert "secret" not in process.stderr


@effects.writes
def create_record(name):
    sent.append(name)
    return len(sent)


def create_all(names, first):
    """Run the tasks one at a time, starting at index `first`, to simulate scheduling."""
    turns = [threading.Event() for _ in names]
    turns[first].set()

    def run_task(index):
        assert turns[index].wait(30)
        try:
            return uuid.uuid4(), [create_record(name) for name in names[index]]
        finally:
            turns[(index + 1) % len(names)].set()

    with ThreadPoolExecutor(len(names)) as pool:
        return list(pool.map(run_task, range(len(names))))


@pytest.mark.parametrize(
    ("names", "outcome"),
    [(["ab", "c", "d"], "match"), (["ba", "c", "d"], "mismatch"), (["ab", "d", "c"], "mismatch")],
)
def test_write_order_matters_within_a_task_only(create_flow, names, outcome):
    flow = create_flow()
    flow.compare(lambda: create_all(["ab", "c", "d"], 0), lambda: create_all(names, 2))
    assert flow.outcomes == [outcome], flow.line


def test_write_before_a_task_differs_from_a_write_after_it(create_flow):
    def send_then_submit():
        send_text("own")
        POOL.submit(send_text, "task").result()

    def submit_then_send():
        POOL.submit(send_text, "task").result()
        send_text("own")

    flow = create_flow()
    flow.compare(send_then_submit, submit_then_send)
    assert flow.outcomes == ["mismatch"]


WORK = queue.Queue()


@pytest.mark.parametrize(
    ("share", "outcome", "send_count"), [([], "error", 1), ([WORK], "match", 2)]
)
def test_shadow_cannot_queue_items_for_a_live_worker(create_flow, share, outcome, send_count):
    def consume_queue():
        while text := WORK.get():
            sent.append(text)
            WORK.task_done()
        WORK.task_done()

    def track_event():
        WORK.put("event")
        WORK.join()

    sent.clear()
    flow, worker = create_flow(share=share), threading.Thread(target=consume_queue)
    worker.start()
    flow.compare(track_event, track_event)
    outcomes = flow.outcomes
    WORK.put(None)
    worker.join()
    assert (outcomes, sent) == ([outcome], ["event"] * send_count)


def compute_in_subinterpreter():
    with InterpreterPoolExecutor(1) as executor:
        return executor.submit(pow, 2, 10).result()


@pytest.mark.parametrize(
    ("candidate", "options", "outcome"),
    [
        (lambda: 1024, {}, "uncomparable"),
        (compute_in_subinterpreter, {}, "error"),
        (compute_in_subinterpreter, {"allow": ["*"]}, "match"),
    ],
)
def test_subinterpreter_works_for_the_caller_and_is_blocked_in_a_shadow(
    create_flow, candidate, options, outcome
):
    flow = create_flow(**options)
    assert flow.compare(compute_in_subinterpreter, candidate) == 1024
    assert flow.outcomes == [outcome], flow.line


def test_worker_that_is_older_than_the_first_flow_gets_no_item_from_a_shadow():
    run_python("""
        import queue, threading, shadowflow
        jobs, consumed, resume = queue.Queue(), [], threading.Event()

        def consume_items():
            consumed.append(jobs.get())
            jobs.task_done()
            resume.wait()

        threading.Thread(target=consume_items, daemon=True).start()
        while not jobs.not_empty._waiters:
            pass
        flow = shadowflow.ShadowFlow("f", 100)
        flow.compare(lambda: jobs.put("live") or jobs.join(), lambda: jobs.put("shadow"))
        assert flow.wait() and flow.stats.error == 1 and jobs.empty()
    """)


def test_task_can_submit_another_after_the_function_has_returned(create_flow):
    def submit_later(is_shadow):
        if is_shadow:  # wait until the shadow has shut down its clone of the executor
            wait_until(lambda: not get_context().interceptor.get_state(_ShadowExecutors))
        POOL.submit(send_text, "late")

    flow = create_flow()
    flow.compare(
        lambda: POOL.submit(submit_later, False) and 1,
        lambda: POOL.submit(submit_later, True) and 1,
    )
    assert flow.outcomes == ["match"], flow.line
