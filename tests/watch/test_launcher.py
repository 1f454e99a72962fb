"""`qkconvert watch -- COMMAND`: it stays out of the command's way, and gives each of its Trainers a LogitWatch."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import tiny
from test_watch_rescue import TEXT, calm

from qkconvert.launcher.command import MOST_RESTARTS

TESTS = Path(__file__).parent
WATCH = [sys.executable, "-m", "qkconvert", "watch"]


def watch(*flags, program, **environment):
    command = [sys.executable, "-c", program] if isinstance(program, str) else program
    environment = os.environ | {"DS_ACCELERATOR": "cpu"} | environment
    return subprocess.run(
        [*WATCH, *flags, "--", *command], env=environment, capture_output=True, text=True, timeout=600
    )


def test_output_and_the_exit_code_pass_through_and_nothing_is_imported_or_left(tmp_path):
    (tmp_path / "own").mkdir()
    (tmp_path / "own/sitecustomize.py").write_text("MARK = 'mine'")
    program = (
        "import sys, sitecustomize\n"
        "print(sitecustomize.MARK, {'torch', 'qkconvert'} & sys.modules.keys())\n"
        "print('said', file=sys.stderr)\n"
        "sys.exit(7)"
    )
    path = os.pathsep.join([str(tmp_path / "own"), os.environ.get("PYTHONPATH", "")])
    done = watch("--rescue", program=program, PYTHONPATH=path, TMPDIR=str(tmp_path))
    assert (done.returncode, done.stdout) == (7, "mine set()\n")
    assert done.stderr.splitlines() == ["said", "Nothing was watched: the command started no transformers Trainer."]
    assert [path.name for path in tmp_path.iterdir()] == ["own"]


def test_a_run_that_was_never_guarded_is_no_success():
    assert [watch(*flags, program="pass").returncode for flags in ([], ["--rescue"])] == [0, 3]


def test_bad_input_is_refused(refused):
    assert "Can't start no-such-trainer" in refused("watch", "--", "no-such-trainer")
    assert "--every can't be 0" in refused("watch", "--every", 0, "--", "true")


WITH_A_DAEMON = """
import subprocess, sys, time
daemon = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(90)"], start_new_session=True)
print(daemon.pid, flush=True)
time.sleep(float(sys.argv[1]))
"""


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize("number", [None, signal.SIGTERM, signal.SIGINT, signal.SIGKILL])
def test_signals_pass_through_and_no_child_outlives_it(number):
    command = [*WATCH, "--", sys.executable, "-c", WITH_A_DAEMON, "90" if number else "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, start_new_session=True) as launcher:
        daemon = int(launcher.stdout.readline())
        if number:
            launcher.send_signal(number)
        assert launcher.wait(30) == -(number or 0)
    deadline = time.monotonic() + (30 if number == signal.SIGKILL else 0)
    while not is_gone(daemon) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert is_gone(daemon)


STOPPING = """
import sys
from qkconvert.launcher.journal import Journal, tell_launcher
print(Journal.inherited().checkpoint_to_resume())
for training in sys.argv[2:]:
    tell_launcher("attached", training)
tell_launcher("saved", "checkpoint-2")
tell_launcher(sys.argv[1])
sys.exit(1)
"""


@pytest.mark.parametrize(
    ("arguments", "restarts"),
    [
        (["stopped on one node", "a"], MOST_RESTARTS),
        (["stopped on several nodes", "a"], 0),
        (["stopped on one node", "a", "b"], 0),
    ],
    ids=["bounded", "the scheduler's job", "it would repeat another training"],
)
def test_when_it_restarts(arguments, restarts):
    done = watch("--rescue", program=[sys.executable, "-c", STOPPING, *arguments])
    assert (done.returncode, done.stdout.split()) == (75, ["None", *["checkpoint-2"] * restarts])
    assert done.stderr.splitlines()[-1].endswith("resume from checkpoint-2.")


def test_a_stop_counts_even_if_a_shell_script_loses_its_exit_code():
    stopping = [sys.executable, "-c", STOPPING, "stopped on one node", "a"]
    done = watch("--rescue", program=["sh", "-c", '"$@"; true', "sh", *stopping])
    assert (done.returncode, done.stdout.split()) == (75, ["None", *["checkpoint-2"] * MOST_RESTARTS])


def test_a_command_that_restarts_its_own_run_is_left_to_it():
    restarting = STOPPING.replace("sys.exit(1)", 'tell_launcher("attached", "a"); tell_launcher("measured")')
    done = watch("--rescue", program=[sys.executable, "-c", restarting, "stopped on one node", "a"])
    assert (done.returncode, done.stdout, done.stderr) == (0, "None\n", "")


@pytest.fixture
def script(tmp_path):
    calm().save_pretrained(tmp_path / "source")
    tiny.tokenizer().save_pretrained(tmp_path / "source")
    (tmp_path / "text.txt").write_text(TEXT[:20_000], encoding="utf-8")
    return [TESTS / "launched.py", tmp_path / "run"]


def assert_rescued(done, folder, step, measured):
    assert done.returncode == 0, done.stderr[-4000:]
    log = json.loads((folder / "run/trainer_state.json").read_text())["log_history"]
    peaks = [(entry["step"], entry["attention/max_logit"]) for entry in log if "attention/max_logit" in entry]
    assert [entry["step"] for entry in log if "rescue/ceiling" in entry] == [step]
    assert [step for step, _ in peaks] == measured
    assert peaks[-1][1] < 100 < dict(peaks)[step]
    assert (folder / "steps-0").read_text() == "1 2 3 4 5 6 7 8 "


@pytest.mark.parametrize(("option", "measured"), [("trl", [2, 4, 6, 8]), ("own-watch", [4, 8])])
def test_a_script_that_knows_nothing_of_it_is_rescued(script, tmp_path, option, measured):
    done = watch("--rescue", "--every", "2", program=[sys.executable, *script, option])
    assert_rescued(done, tmp_path, 4, measured)


def test_a_sharded_run_is_restarted_from_its_rescue_and_not_from_step_0(script, tmp_path):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    done = watch("--rescue", "--every", "2", program=[*torchrun, *script, "zero"])
    assert_rescued(done, tmp_path, 4, [2, 4, 6, 8])


def test_a_python_that_cannot_import_us_trains_and_is_no_success(tmp_path):
    (tmp_path / "transformers").mkdir()
    (tmp_path / "transformers/__init__.py").touch()
    (tmp_path / "transformers/trainer.py").write_text("class Trainer:\n    def train(self, resume): print('trained')")
    program = (
        f"import sys; sys.path.insert(0, {str(tmp_path)!r}); from transformers.trainer import *; Trainer().train()"
    )
    done = watch("--rescue", program=program)
    assert (done.returncode, done.stdout) == (3, "trained\n")
    assert "can't import qkconvert" in done.stderr.splitlines()[-1]
