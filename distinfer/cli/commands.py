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

Answer = tuple[Any, Callable[[Any], str]]


def init(options: Namespace, observer: Observer) -> Answer:
    from distinfer.api.init import init

    return init(
        options.model, options.input, output=options.output, columns=options.column, observer=observer
    ).text, str


def submit(options: Namespace, observer: Observer) -> Answer:
    run: Callable[..., Any] = distinfer.detach if options.detach else distinfer.submit
    retrying = {"retry_failed": True} if options.retry_failed else {}
    result = run(options.job, options.overrides, overwrite=options.overwrite, observer=observer, **retrying)
    return result, render.detached if options.detach else render.summary


def plan(options: Namespace, observer: Observer) -> Answer:
    return distinfer.plan(options.job, options.overrides, overwrite=options.overwrite, observer=observer), render.plan


def status(options: Namespace, observer: Observer) -> Answer:
    from distinfer.api.status import status

    return status(options.output), render.status


def doctor(options: Namespace, observer: Observer) -> Answer:
    from distinfer.api.doctor import doctor

    return doctor(options.cluster), render.diagnosis


def schema(options: Namespace, observer: Observer) -> Answer:
    from distinfer.api.schema import schema

    return json.dumps(schema(), indent=2), str


def completion(options: Namespace, observer: Observer) -> Answer:
    return script(build_parser(), options.shell), str
