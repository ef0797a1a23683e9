"""Run a Gallop program on Ray's workers: train.py --nodes 2 --ranks 8 --gpu -- /path/to/program

Each Ray Train worker is one node of the job. Every machine needs `gallop` on its PATH, the program,
and a runtime. Ray restarts a failed job, so the program should resume from its own checkpoints.
"""

import argparse
import socket
import subprocess
from typing import Any

import ray.train
from ray.train.collective import broadcast_from_rank_zero
from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer


def run_node(config: dict[str, Any]) -> None:
    context = ray.train.get_context()
    with socket.socket() as reserved:
        # Bound but not listening, the port is kept from others and free for rank 0.
        reserved.bind((ray.util.get_node_ip_address(), 0))
        reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        address, port = broadcast_from_rank_zero(reserved.getsockname())
        launch = [
            "gallop",
            "launch",
            f"--nproc-per-node={config['ranks']}",
            f"--nnodes={context.get_world_size()}",
            f"--node-rank={context.get_world_rank()}",
            f"--master-addr={address}",
            f"--master-port={port}",
        ]
        subprocess.run([*launch, "--", *config["command"]], check=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=1)
    parser.add_argument("--ranks", type=int, default=1, help="on each node")
    parser.add_argument("--cpus", type=int, default=1, help="for each rank")
    parser.add_argument("--gpu", action="store_true", help="give each rank a GPU")
    parser.add_argument("--max-restarts", type=int, default=0)
    parser.add_argument("command", nargs="+")
    args = parser.parse_args()

    resources = {"CPU": args.ranks * args.cpus, "GPU": args.ranks if args.gpu else 0}
    DataParallelTrainer(
        run_node,
        train_loop_config={"ranks": args.ranks, "command": args.command},
        scaling_config=ray.train.ScalingConfig(
            num_workers=args.nodes, use_gpu=args.gpu, resources_per_worker=resources
        ),
        run_config=ray.train.RunConfig(
            failure_config=ray.train.FailureConfig(max_failures=args.max_restarts),
            worker_runtime_env={"env_vars": {"OMP_NUM_THREADS": str(args.cpus)}},
        ),
    ).fit()


if __name__ == "__main__":
    main()
