"""For each command, a function that calls the API. It returns the result, and how to word that for people."""

import json
from argparse import Namespace
from collections.abc import Callable
from typing import Any

import distinfer
from distinfer.api.events import Observer
from distinfer.cli import render
from distinfer.cli.completion import script
from distinfer.cli.parser import build_parser
from distinfer.cli.sample import Trial
from distinfer.errors import Refused

Answer = tuple[Any, Callable[[Any], str]]


def init(options: Namespace, observer: Observer) -> Answer:
    job = distinfer.init(options.model, options.input, output=options.output, columns=options.column, observer=observer)
    return job.text, str


def submit(options: Namespace, observer: Observer) -> Answer:
    if options.limit is not None:
        if options.detach:
            raise Refused("--limit tries a job on this machine, so it does not go with --detach")
        summary = distinfer.submit(options.job, options.overrides, limit=options.limit, observer=observer)
        return Trial.of(summary), render.trial
    run: Callable[..., Any] = distinfer.detach if options.detach else distinfer.submit
    flags = {"overwrite": options.overwrite, "retry_failed": options.retry_failed}
    result = run(options.job, options.overrides, observer=observer, **flags)
    return result, render.detached if options.detach else render.summary


def plan(options: Namespace, observer: Observer) -> Answer:
    return distinfer.plan(options.job, options.overrides, overwrite=options.overwrite, observer=observer), render.plan


def profile(options: Namespace, observer: Observer) -> Answer:
    return distinfer.profile(options.job, options.overrides, trace=options.trace, observer=observer), render.profile


def status(options: Namespace, observer: Observer) -> Answer:
    return distinfer.status(options.output), render.status


def doctor(options: Namespace, observer: Observer) -> Answer:
    return distinfer.doctor(options.cluster), render.diagnosis


def schema(options: Namespace, observer: Observer) -> Answer:
    from distinfer.api.schema import schema

    return json.dumps(schema(), indent=2), str


def completion(options: Namespace, observer: Observer) -> Answer:
    return script(build_parser(), options.shell), str
