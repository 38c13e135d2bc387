"""How `evaluate` ends: a plain sentence, and a command that runs."""

import shlex

import pytest
from helpers import shorten_cascade
from typer.main import get_command

from toughen.audit import advice
from toughen.cli import app


def ending(out):
    sentence, step = out.splitlines()[-2:]
    return sentence, shlex.split(step.partition(": toughen ")[2])


def test_the_advice_leads_from_a_quick_test_to_the_report(run, monkeypatch):
    shorten_cascade(monkeypatch)
    sentence, command = ending(run("evaluate net.py:build --data images/test --eps 6/255 --attacks fgsm")[1])
    assert sentence == (
        "The model is right on 100.0% of the images, and on at most 90.0% when an attacker may change every pixel "
        "by up to 6/255 of its range."
    )
    assert command == ["evaluate", "net.py:build", "--data", "images/test", "--eps", "6/255"]
    sentence, next_command = ending(run(*command)[1])
    assert "and on 90.0% when" in sentence
    assert next_command == ["report", *command[1:]]


def test_every_flag_that_is_passed_on_exists():
    commands = get_command(app).commands
    passed_on = {"report": advice._TEST, "train": advice._MODEL + advice._TABLE, "predict": advice._MODEL}
    for name, flags in passed_on.items():
        assert set(flags) <= {parameter.opts[0] for parameter in commands[name].params}, name


def test_a_vulnerable_model_is_sent_to_training_and_a_failed_hardening_says_so(run, project, write_grey):
    write_grey(project / "images/train/dark", range(71, 128, 6))
    write_grey(project / "images/train/light", range(129, 186, 6))
    test = "evaluate net.py:build --eps 0.25 --attacks fgsm --data"
    assert "TRAINING_IMAGES" in ending(run(f"{test} images/test")[1])[1]
    _, command = ending(run(f"{test} images")[1])
    assert command[:5] == ["train", "--model", "net.py:build", "--data", "images"]
    assert run(*command, "--epochs", "1")[0] == 0
    seen = run("evaluate runs/hardened --model net.py:build --attacks fgsm --data images/train")[1]
    assert ending(seen)[0] == "The model cannot be judged by this test, for the reason in the warning."

    out = run("evaluate runs/hardened --model net.py:build --attacks fgsm")[1]
    sentence, command = ending(out)
    assert "[hardening-failed]" in out
    assert sentence.endswith("so its hardening failed.")
    assert command[-4:] == ["--eps", "0.125", "--out", "runs/hardened-2"]
    assert run(*command, "--epochs", "1", "--method", "natural")[0] == 0
    assert "hardening" not in run("evaluate runs/hardened-2 --model net.py:build --attacks fgsm --eps 0.25")[1]


def test_a_run_that_ignores_a_rare_class_is_sent_to_balancing(run, project, write_grey):
    for split, common, rare in (("train", 24, 2), ("test", 18, 2)):
        write_grey(project / f"uneven/{split}/dark", [100] * common)
        write_grey(project / f"uneven/{split}/light", [160] * rare)
    run("train --model net.py:blind --data uneven --mean 0.1 --std 1 --epochs 1 --set balance=false --out a")
    out = run("evaluate a --model net.py:blind --attacks fgsm")[1]
    assert ending(out)[0].startswith("The model does not tell these classes apart")
    assert "with the classes balanced" in out
    assert "learning rate" not in out
    command = ending(out)[1]
    assert command[command.index("--mean") + 1] == "0.1"
    assert "drawn more often" in run(*command, "--epochs", "1")[2]


@pytest.mark.parametrize(("topic", "present", "absent"), [("attacks", "pgd-N", "faat"), ("Data", "digits", "pgd")])
def test_list_takes_a_topic(run, topic, present, absent):
    out = run(f"list {topic}")[1]
    assert present in out
    assert absent not in out
    assert run("list model")[::2] == (2, "Unknown topic 'model'; did you mean models?\n")
