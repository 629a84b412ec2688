"""A task whose body is shadowed, for a real worker to run."""

import os
import time

import structlog
from celery import Celery, current_task

import shadowflow

app = Celery(broker=os.environ["BROKER"], backend=os.environ["BROKER"])
log_file = open(os.environ["LINES"], "a")  # noqa: SIM115
logger = structlog.wrap_logger(
    structlog.WriteLogger(log_file), [structlog.processors.JSONRenderer()]
)
shadowflow.configure(cpu_budget=None, exit_drain=float(os.environ["DRAIN"]))
flow = shadowflow.ShadowFlow("task", 100, logger=logger, timeout=None)


def describe_task(task, number):
    task.update_state(state="PROGRESS", meta={"number": number})
    return number, task.request.id, task.request.args, current_task.name, current_task.request.id


def describe_task_after_delay(task, number):
    time.sleep(float(os.environ["DELAY"]))  # the child process exits while its shadow runs
    return describe_task(task, number)


@app.task(bind=True, name="work")
def work(self, number):
    return flow.compare(describe_task, describe_task_after_delay, self, number)
