"""When Ray last had work that is not ours. The public state API needs the dashboard, so this reads the GCS."""

from __future__ import annotations

import time
from typing import Any

import ray
from ray.core.generated import gcs_pb2

from ...model import RAY_NAMESPACE


def _foreign(namespace: str) -> bool:
    return namespace != RAY_NAMESPACE and not namespace.startswith("_ray_internal_")


def last_used() -> float:
    """Return the time now while a driver or an actor (Serve's outlive their driver) runs, else the last job's end."""
    tables: Any = gcs_pb2
    gcs = ray._private.state.state._connect_and_get_accessor()
    rows = gcs.get_job_table(skip_submission_job_info_field=True, skip_is_running_tasks_field=True)
    jobs = [job for job in map(tables.JobTableData.FromString, rows) if _foreign(job.config.ray_namespace)]
    actors = map(tables.ActorTableData.FromString, gcs.get_actor_table(None, "ALIVE"))
    # A submitted job that never calls ray.init() shows only as its supervisor.
    if any(not job.is_dead for job in jobs) or any(
        _foreign(actor.ray_namespace) or actor.class_name == "JobSupervisor" for actor in actors
    ):
        return time.time()
    return float(max((job.end_time for job in jobs), default=0) / 1000)
