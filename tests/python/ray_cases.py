"""The processes of test_batch_on_ray.py: a cluster of two nodes, and a driver whose rows can kill their worker."""

import os
import signal
import sys
import time
from pathlib import Path

from headrace.batch.driver import run_batch
from headrace.batch.job_files import JobFile
from headrace.batch.jobs import Order


def serve_two_nodes():
    from ray.cluster_utils import Cluster

    cluster = Cluster()
    try:
        for _ in range(2):
            cluster.add_node(num_cpus=1, object_store_memory=80 << 20, include_dashboard=False)
        print(f"address {cluster.address}", flush=True)
        sys.stdin.read()
    finally:
        cluster.shutdown()


def drive(address):
    folder = Path.cwd()

    def maker(job):
        import ray

        with (folder / "attempts").open("a") as log:
            print(job.prompt, ray.get_runtime_context().get_node_id(), file=log)
        attempts = (folder / "attempts").read_text().split().count(job.prompt)
        if job.prompt == "fatal" or (job.prompt == "unlucky" and attempts == 1):
            os.kill(os.getpid(), signal.SIGKILL)
        time.sleep(0.1)
        return job.prompt.encode()

    order = Order("pictures", "png", None, None, {"seed": 0}, folder)
    run_batch(JobFile(folder / "jobs.txt"), order, folder / "out", lambda: maker, address)


if __name__ == "__main__":
    drive(sys.argv[1]) if sys.argv[1:] else serve_two_nodes()
