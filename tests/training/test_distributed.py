"""Two processes under torchrun, with gloo."""

import json
import os
import socket
import subprocess
import sys
import time

import distributed_job
import psutil
import pytest
import torch
from helpers import same_weights
from torch.utils._pytree import tree_leaves

import toughen
from toughen.methods import PARTS

TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]
ONE_THREAD = os.environ | {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}


def meeting_place():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return ["--master-addr=127.0.0.1", f"--master-port={probe.getsockname()[1]}"]


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    command = [*TORCHRUN, *meeting_place(), "--nproc-per-node=2", distributed_job.__file__, folder]
    subprocess.run(command, env=ONE_THREAD, check=True, timeout=300)
    return [torch.load(folder / f"{rank}.pt") for rank in range(2)]


@pytest.mark.parametrize("part", PARTS)
def test_weights_buffers_and_the_parts_state_are_equal_across_ranks(part, found):
    for first, second in zip(*(tree_leaves(rank["parts"][part]) for rank in found), strict=True):
        assert torch.equal(first, second) if isinstance(first, torch.Tensor) else first == second


@pytest.mark.parametrize("method", distributed_job.DETERMINISTIC)
def test_two_ranks_match_one(method, found):
    (weights, history), alone = found[0]["deterministic"][method], distributed_job.deterministic(method)
    torch.testing.assert_close(weights, alone.model.state_dict(), atol=1e-9, rtol=0)
    assert history[-1] | {"seconds": 0} == pytest.approx(alone.history[-1] | {"seconds": 0}, rel=1e-6)


def test_evaluation_counts_each_image_once(found):
    alone = distributed_job.evaluation().to_dict()
    assert 0 < alone["robust_accuracy"] < alone["clean_accuracy"]
    for shared in (rank["evaluation"] for rank in found):
        assert shared["broken_by"] == alone["broken_by"]
        assert shared["attacks"]["fgsm"]["backward_passes"] == alone["attacks"]["fgsm"]["backward_passes"]


def test_ranks_with_different_settings_are_refused(found):
    assert all("different settings" in rank["refusal"] for rank in found)


def test_two_nodes_finish_after_one_is_killed(tmp_path):
    def nodes(*arguments):
        command = [*TORCHRUN, *meeting_place(), "--nnodes=2"]
        return [
            subprocess.Popen(
                [*command, f"--node-rank={rank}", "-m", "toughen", *arguments],
                env=ONE_THREAD,
                stdout=subprocess.PIPE,
            )
            for rank in range(2)
        ]

    def train(out):
        settings = ["--model", "wrn-10-1", "--method", "free+ikl+faat", "--set", "free.replays=2", "--limit", "400"]
        return nodes("train", "--data", "digits", *settings, "--epochs", "12", "--out", str(tmp_path / out))

    def finished(processes):
        printed = [process.communicate(timeout=200)[0] for process in processes]
        assert [process.returncode for process in processes] == [0, 0]
        assert printed[1] == b""
        return printed[0]

    first, second = train("broken")
    while not (tmp_path / "broken/resume.pt").exists():
        assert first.poll() is None
        time.sleep(0.01)
    for process in [*psutil.Process(second.pid).children(), second]:
        process.kill()
    assert first.communicate(timeout=200)[0] == second.communicate()[0] == b""
    assert first.returncode != 0
    finished(train("broken"))
    finished(train("unbroken"))
    assert same_weights(toughen.load(tmp_path / "broken"), toughen.load(tmp_path / "unbroken"))
    assert (
        json.loads(finished(nodes("evaluate", str(tmp_path / "broken"), "--attacks=fgsm", "--limit=51", "--json")))[
            "n"
        ]
        == 51
    )
