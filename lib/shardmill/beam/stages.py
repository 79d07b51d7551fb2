"""Stages as Beam steps. A pipeline has one element: the pickled state or, once anything has failed, the error."""

import pickle
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple

import apache_beam as beam

from shardmill.errors import ShardmillError
from shardmill.job.engine import Stage, begin, end, remote


class Element(NamedTuple):
    staging: str | None
    state: bytes

    @classmethod
    def of(cls, staging: str | None, make: Callable[[], Any]) -> "Element":
        try:
            return cls(staging, pickle.dumps(make()))
        except ShardmillError as error:
            return cls(staging, pickle.dumps(error))

    def opened(self) -> Any:
        if isinstance(state := pickle.loads(self.state), ShardmillError):
            raise state
        return state


def after(element: Any, stage: Stage[Any, Any, Any]) -> Any:
    """The element once a stage has run. Only tasks and their results are shuffled."""
    name = stage.name.capitalize()
    if stage.work is None:
        return element | name >> beam.Map(partial(_end, stage), [])
    begun = element | f"{name}/Plan" >> beam.Map(partial(_begin, stage))
    shared = beam.pvalue.AsSingleton(begun | f"{name}/Share" >> beam.MapTuple(lambda own, run, _: (own.staging, run)))
    results = (
        begun
        | f"{name}/List" >> beam.FlatMap(lambda each: enumerate(each[2]))
        | f"{name}/Spread" >> beam.GroupByKey()
        | f"{name}/Run" >> beam.Map(_run_task, shared)
    )
    waiting = begun | f"{name}/Wait" >> beam.Map(lambda each: each[0])
    return waiting | f"{name}/Gather" >> beam.Map(partial(_end, stage), beam.pvalue.AsList(results))


def _begin(stage: Stage[Any, Any, Any], element: Element) -> tuple[Element, bytes, list[bytes]]:
    try:
        work = begin(stage, state := element.opened())
    except ShardmillError as error:
        work, state = None, error
    tasks = list(map(pickle.dumps, work.tasks)) if work else []
    return Element(element.staging, pickle.dumps(state)), pickle.dumps(work and work.run), tasks


def _run_task(indexed: tuple[int, Iterable[bytes]], shared: tuple[Any, bytes]) -> tuple[int, bytes]:
    index, tasks = indexed
    return index, remote.run_task(*shared, next(iter(tasks)))


def _end(stage: Stage[Any, Any, Any], element: Element, results: list[tuple[int, bytes]]) -> Element:
    return Element.of(element.staging, lambda: end(stage, element.opened(), remote.unpack_results(list(results))))
