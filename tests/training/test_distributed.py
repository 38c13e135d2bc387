"""Two processes under torchrun, with gloo. One job serves all the tests, as starting it is most of the cost."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import distributed_job
import pytest
import torch
from torch.utils._pytree import tree_leaves

import toughen
from toughen.methods import PARTS
from toughen.utils.distributed import name_this_attempt
from toughen.utils.heartbeat import silence_limit


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    options = ["--nproc-per-node=2", "--max-restarts=1"]
    command = [*torchrun, *options, distributed_job.__file__, folder]
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    finished = subprocess.run(command, env=environment, stderr=subprocess.PIPE, text=True, timeout=600)
    assert finished.returncode == 0, finished.stderr
    return folder, finished.stderr


@pytest.fixture(scope="module")
def found(job):
    folder, _ = job
    return [torch.load(folder / f"first-{rank}.pt") | torch.load(folder / f"second-{rank}.pt") for rank in range(2)]


def assert_equal(first, second):
    for one, other in zip(tree_leaves(first), tree_leaves(second), strict=True):
        assert torch.equal(one, other) if isinstance(one, torch.Tensor) else one == other


@pytest.mark.parametrize("part", PARTS)
def test_weights_buffers_and_the_parts_state_are_equal_across_ranks(part, found):
    assert_equal(found[0]["parts"][part], found[1]["parts"][part])


@pytest.mark.parametrize("case", ["stochastic depth", "uneven classes", "own probe", "own evaluation"])
def test_ranks_stay_equal_with_a_users_layer_or_part(case, found):
    assert_equal(found[0][case], found[1][case])


@pytest.mark.parametrize("method", distributed_job.DETERMINISTIC)
def test_two_ranks_with_uneven_shares_match_one(method, found):
    weights, history = found[0]["deterministic"][method]
    weights_alone, history_alone = distributed_job.deterministic(method)
    torch.testing.assert_close(weights, weights_alone, atol=1e-9, rtol=0)
    assert history[-1] | {"seconds": 0} == pytest.approx(history_alone[-1] | {"seconds": 0}, rel=1e-6)


def test_a_weight_has_a_gradient_if_any_rank_used_it(found):
    for rank in found:
        assert rank["unused"] == [0.25 * 4 + 0.75 * 8, 0.75 * 16, None]


@pytest.mark.parametrize("method", ["pgd", "fat+faat"])
def test_one_rank_runs_out_of_memory_in_the_middle_of_the_exchange(method, found):
    weights, has_failed = found[1]["out of memory"][method]
    assert has_failed
    assert_equal(weights, found[0]["out of memory"][method][0])
    torch.testing.assert_close(weights, distributed_job.out_of_memory(method)[0], atol=1e-9, rtol=0)


def test_more_batches_send_no_more_pickled_objects(found):
    with_two_batches, with_six = found[0]["pickled"]
    assert 0 < with_two_batches == with_six


def test_evaluation_counts_each_image_once(found):
    alone = distributed_job.evaluation()
    assert 0 < alone["robust_accuracy"] < alone["clean_accuracy"]
    for shared in (rank["evaluation"] for rank in found):
        assert shared["broken_by"] == alone["broken_by"]
        assert shared["attacks"]["fgsm"]["backward_passes"] == alone["attacks"]["fgsm"]["backward_passes"]


def test_a_slow_rank_is_not_taken_for_a_dead_one(found):
    assert found[0]["slow evaluation"]["broken_by"] == found[0]["evaluation"]["broken_by"]


def test_a_silent_rank_ends_the_job_and_the_restart_resumes_it(job, found):
    assert "Another process of this job has died or cannot be reached" in job[1]
    for rank in found:
        run, first_update = rank["resumed"]
        assert first_update == distributed_job.FREEZING_UPDATE
        assert_equal(run, rank["unbroken"])


def test_a_signal_to_one_rank_stores_the_run_and_stops_all(found):
    for rank in found:
        run, first_update = rank["interrupted"]
        assert first_update == 5
        assert_equal(run, rank["unbroken"])


@pytest.mark.parametrize(
    ("case", "words"),
    [("different", "different settings"), ("nan", "odd figure became NaN"), ("reentrant", "use_reentrant=False")],
)
def test_every_rank_names_the_mistake(case, words, found):
    assert all(words in rank[case] for rank in found)


def test_a_callback_of_one_rank_fails_or_stops_all_and_the_leader_alone_gets_events(found):
    errors, evaluated, weights, stopped_at = zip(*(rank["callbacks"] for rank in found), strict=True)
    assert "another process" in errors[0]
    assert errors[1] == "division by zero"
    assert evaluated == ([9, 9], [])
    assert_equal(*weights[0])
    assert stopped_at == (2 / 6, 2 / 6)


def test_only_the_leader_prints(found):
    assert json.loads(found[0]["printed"])["n"] == 51
    assert found[1]["printed"] == ""


def test_torch_prints_no_advice_about_ddp(job):
    assert "find_unused_parameters" not in job[1]


def test_a_restart_ignores_what_dead_processes_left_in_the_store():
    store = torch.distributed.HashStore()
    store.set("toughen/token/2", "of a process that died before it had joined")
    attempts = []
    with ThreadPoolExecutor(3) as pool:
        for _ in range(2):
            attempts.append(set(pool.map(lambda rank: name_this_attempt(store, rank, 3), range(3))))
    assert len(attempts[0]) == len(attempts[1]) == 1
    assert attempts[0] != attempts[1]


@pytest.mark.parametrize("text", ["2m", "0", "nan", "1e9"])
def test_a_bad_limit_of_silence_is_refused(text, monkeypatch):
    monkeypatch.setenv("TOUGHEN_RANK_TIMEOUT", text)
    with pytest.raises(toughen.ToughenError, match="number of seconds"):
        silence_limit()
