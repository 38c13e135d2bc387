"""Train on two torchrun nodes, each in a network namespace of its own, and break them.

python benchmarks/nodes.py [parts] [kill] [silence] [--rendezvous static|c10d] [--timeout SECONDS]

parts     Every part of a method ends with equal weights and state on both ranks.
kill      One node is killed and started again. The job ends with the weights of an unbroken one.
silence   One node's link goes down. Both nodes end by themselves.

It needs Linux, root and iproute2. The namespaces are joined only to each other, and are removed at the end.
"""

import argparse
import hashlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from unittest import mock

import psutil

ADDRESSES = ["192.0.2.1", "192.0.2.2"]  # of a block that is reserved for examples
LINK = "link0"
MOST_SECONDS = 600
TRAIN = [
    *["-m", "toughen", "train", "--data=digits", "--limit=300", "--model=wrn-10-1", "--epochs=8"],
    *["--method=free+ikl+faat+awp", "--set=free.replays=2", "--batch-size=51", "--lr=0.02", "--device=cpu"],
]


def ip(*arguments):
    subprocess.run(["ip", *arguments], check=True)


@contextmanager
def linked_namespaces():
    """Yield the names of two network namespaces, with a virtual cable between them."""
    names = [f"toughen-{os.getpid()}-{node}" for node in range(2)]
    with ExitStack() as stack:
        for name in names:
            ip("netns", "add", name)
            stack.callback(ip, "netns", "delete", name)
        ip("-n", names[0], "link", "add", LINK, "type", "veth", "peer", "name", LINK, "netns", names[1])
        for name, address in zip(names, ADDRESSES, strict=True):
            ip("-n", name, "address", "add", f"{address}/24", "dev", LINK)
            ip("-n", name, "link", "set", LINK, "up")
            ip("-n", name, "link", "set", "lo", "up")
        yield names


def kill(launcher):
    """End a node's torchrun and its workers at once."""
    if launcher.poll() is None:
        for process in [*psutil.Process(launcher.pid).children(recursive=True), launcher]:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        launcher.wait()


class Cluster:
    """Two nodes that share no file: each has its own working folder, cache and log."""

    def __init__(self, stack, options):
        self.namespaces = stack.enter_context(linked_namespaces())
        root = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        self.folders = [root / f"node{node}" for node in range(2)]
        for folder in self.folders:
            folder.mkdir()
        self._stack = stack
        self._options = options

    def start(self, node, program, restarts=0):
        """Start torchrun on one node."""
        if self._options.rendezvous == "static":
            meeting = [f"--node-rank={node}", f"--master-addr={ADDRESSES[0]}"]
        else:
            meeting = ["--rdzv-backend=c10d", f"--rdzv-endpoint={ADDRESSES[0]}:29500", "--rdzv-id=job"]
            meeting += [f"--rdzv-conf=is_host={node == 0}", f"--local-addr={ADDRESSES[node]}"]
        torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", f"--max-restarts={restarts}"]
        folder = self.folders[node]
        environment = os.environ | {
            "GLOO_SOCKET_IFNAME": LINK,
            "OMP_NUM_THREADS": "1",
            "TOUGHEN_CACHE": str(folder / "cache"),
            "TOUGHEN_RANK_TIMEOUT": str(self._options.timeout),
        }
        if self._options.rendezvous == "c10d":  # without it, torchrun never takes in a node that has started again
            environment["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"
        command = ["ip", "netns", "exec", self.namespaces[node], *torchrun, *meeting, *program]
        with (folder / "log").open("a") as log:
            launcher = subprocess.Popen(command, cwd=folder, env=environment, stdout=log, stderr=log)
        self._stack.callback(kill, launcher)
        return launcher

    def start_both(self, program, restarts=0):
        return [self.start(node, program, restarts) for node in range(2)]

    def log(self, node):
        return (self.folders[node] / "log").read_text()

    def require(self, condition, problem):
        if not condition:
            sys.exit(f"{self.log(0)}\n{self.log(1)}\nFailed: {problem}.")

    def finish(self, launchers):
        statuses = [launcher.wait(MOST_SECONDS) for launcher in launchers]
        self.require(statuses == [0, 0], f"the nodes ended with {statuses}")

    def wait_for_checkpoint(self, run, launchers):
        while not (self.folders[0] / run / "resume.pt").exists():
            self.require(all(launcher.poll() is None for launcher in launchers), "a node ended early")
            time.sleep(0.01)


def train_every_part():
    """Run on each rank: train with each part, and write a hash of all that the ranks must have in common."""
    from torch import Tensor
    from torch.utils._pytree import tree_leaves

    import toughen
    from toughen.methods import PARTS
    from toughen.training.trainer import Trainer

    hashes = {}
    update = Trainer.update

    def update_and_hash(trainer, batch):
        update(trainer, batch)
        holders = [trainer.model, *(part for part in trainer.method.parts if not part.per_rank)]
        leaves = tree_leaves([holder.state_dict() for holder in holders])
        content = [leaf.numpy().tobytes() if isinstance(leaf, Tensor) else leaf for leaf in leaves]
        hashes[name] = hashlib.sha256(repr(content).encode()).hexdigest()

    with mock.patch.object(Trainer, "update", update_and_hash):
        for name in PARTS:
            settings = {"epochs": 1, "batch_size": 15, "limit": 45, "device": "cpu", "progress": False}
            toughen.train("wrn-10-1", "digits", method=name, **settings)
    Path("hashes.json").write_text(json.dumps(hashes))


def check_parts(cluster):
    cluster.finish(cluster.start_both([str(Path(__file__).resolve())]))
    first, second = (json.loads((folder / "hashes.json").read_text()) for folder in cluster.folders)
    unequal = [name for name in first if first[name] != second[name]]
    cluster.require(first and not unequal, f"the ranks differ with {unequal}")
    return f"all {len(first)} parts end with equal weights and state on both ranks"


def check_kill(cluster):
    from safetensors.numpy import load_file

    cluster.finish(cluster.start_both([*TRAIN, "--out=unbroken"]))
    program = [*TRAIN, "--out=broken"]
    first, second = cluster.start_both(program, restarts=3)
    cluster.wait_for_checkpoint("broken", [first, second])
    kill(second)
    cluster.finish([first, cluster.start(1, program, restarts=3)])  # the first node's torchrun was left running

    resuming = [line for line in cluster.log(0).splitlines() if line.startswith("Resuming")]
    cluster.require(resuming, "the job did not resume")
    broken, unbroken = (load_file(cluster.folders[0] / run / "last.safetensors") for run in ("broken", "unbroken"))
    cluster.require(all((broken[key] == unbroken[key]).all() for key in unbroken), "the weights differ")
    return f'"{resuming[0]}" The weights equal the unbroken job\'s, bit for bit'


def check_silence(cluster):
    launchers = cluster.start_both([*TRAIN, "--out=silent"])
    cluster.wait_for_checkpoint("silent", launchers)
    ip("-n", cluster.namespaces[1], "link", "set", LINK, "down")
    started = time.monotonic()
    statuses = [launcher.wait(MOST_SECONDS) for launcher in launchers]
    cluster.require(all(statuses), f"the nodes ended with {statuses}")
    cluster.require("cannot be reached" in cluster.log(0), "the first node did not name the cause")
    return f"both nodes ended {time.monotonic() - started:.0f} s after the link went down"


CHECKS = {"parts": check_parts, "kill": check_kill, "silence": check_silence}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checks", nargs="*", choices=CHECKS)
    parser.add_argument("--rendezvous", choices=["static", "c10d"], default="static")
    parser.add_argument("--timeout", type=int, default=120, help="how long a rank may be silent")
    options = parser.parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the namespaces are removed then too
    for name in options.checks or CHECKS:
        with ExitStack() as stack:
            print(f"{name}: {CHECKS[name](Cluster(stack, options))}.", flush=True)


if __name__ == "__main__":
    if "LOCAL_RANK" in os.environ:
        train_every_part()
    else:
        main()
