"""Runs in Airflow's own environment. For each request on standard input: one dag.test(), and one line of JSON."""

import json
import os
import sys
from datetime import datetime
from pathlib import Path
from types import SimpleNamespace

replies = os.fdopen(os.dup(1), "w")
os.dup2(2, 1)


def serve():
    from airflow.dag_processing.dagbag import DagBag
    from airflow.models.asset import AssetEvent
    from airflow.models.xcom import XComModel
    from airflow.providers.apache.beam.operators import beam
    from airflow.providers_manager import ProvidersManager
    from airflow.utils.db import initdb
    from airflow.utils.session import create_session
    from sqlalchemy import delete, select

    # Beam's operator demands the large Google provider on every runner, but uses it only for Dataflow.
    beam.BeamDataflowMixin.__init__ = lambda _: None
    beam.DataflowConfiguration = lambda: SimpleNamespace(job_name=None)
    initdb()
    for request in map(json.loads, sys.stdin):
        bag = DagBag(Path(request["file"]))
        assert not bag.import_errors, bag.import_errors
        (dag,) = bag.dags.values()
        errors = []
        for task in dag.tasks:
            keep = [lambda context, errors=errors: errors.append(str(context["exception"]))]
            settings = getattr(task, "partial_kwargs", vars(task))
            settings.update(on_failure_callback=keep, on_retry_callback=keep)
        with create_session() as session:
            session.execute(delete(AssetEvent))
        run = dag.test(logical_date=request["date"] and datetime.fromisoformat(request["date"]))
        with create_session() as session:
            returned = select(XComModel.value).filter_by(dag_id=dag.dag_id, run_id=run.run_id, key="return_value")
            reply = {
                "state": run.state,
                "errors": errors,
                "returned": session.scalars(returned.order_by(XComModel.task_id, XComModel.map_index)).all(),
                "events": {event.uri: event.extra for event in session.scalars(select(AssetEvent))},
                "providers": list(ProvidersManager().providers),
            }
        print(json.dumps(reply), file=replies, flush=True)


if __name__ == "__main__":
    serve()
