"""The command that a shell script ends in, learnt without changing a file."""

import os

import pytest

from mcore_gradfix.check import CheckError
from mcore_gradfix.check.inputs import shell_script
from mcore_gradfix.check.inputs.launchers import launch_in
from mcore_gradfix.check.inputs.shell_script import command_of, runs_a_shell

TRAIN = ["torchrun", "--nproc_per_node", "8", "train.py", "--name", "a b"]
LINE = "torchrun --nproc_per_node 8 train.py --name 'a b'"


@pytest.fixture
def dry_run(tmp_path, monkeypatch):
    """It fails if a file of the user's has changed."""
    (home := tmp_path / "a folder").mkdir()
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.chdir(home)
    monkeypatch.setattr(shell_script, "MAX_SECONDS", 10)

    def files():
        return {path: path.is_file() and path.read_bytes() for path in home.rglob("*")}

    def run(text, *arguments, start=("bash",), **others):
        for name, content in {"run.sh": text, "log": "kept", "train.py": "", **others}.items():
            (home / name).write_bytes(content.encode())
        before = files()
        try:
            return command_of([*start, "./run.sh", *arguments], scratch)
        finally:
            assert files() == before

    return run


@pytest.mark.parametrize(
    "text",
    [
        LINE,
        f"\ufeff#!/bin/bash\n{LINE}",
        f"set -euxo pipefail\nmkdir -p out/logs\nrm -rf log train.py\n{LINE} 2>&1 | tee -a log",
        f"set -eo pipefail\nseq 99999 | tee log\nseq 99999 | logger\n{LINE}",
        f"cat /dev/urandom | fold -w 8 | head -1; {LINE}",
        f"seq 2 | while read n; do mkdir $n; if ((n == 2)); then {LINE}; fi; done",
        "N=$(echo 8 | tee log)\n" + LINE.replace("8", "$N"),
        f"nohup {LINE} >log 2>&1 &\necho $! >pid\nwait",
        f"exec > >(tee log) 2>&1\nexec {LINE}",
        f"/bin/rm log; X=$(/bin/rm log) Y=`touch new`; sed -i s/kept/lost/ log; {LINE} &>>log",
        f"/opt/absent/bin/{LINE}",
        'BIN=/opt/absent; EMPTY=()\n$NONE "${EMPTY[@]}" "$BIN/torchrun" --nproc_per_node 8 '
        'train.py --name "a b"',
        f"train() {{ {LINE}; }}\nif [[ 3 > 2 ]] && (( 3 > 2 )); then train; fi",
        f'eval "{LINE} > log"',
        f'timeout 5h bash -c "{LINE} >>log"',
        f"source /opt/absent/set_env.sh\nconda activate x\npip install deepspeed\n{LINE}",
        f"python prepare.py\ntorchrun convert.py\n{LINE}\npython plot.py",
        f"{LINE}\nmegatron export --to_hf true\nswift infer --model out",
        f"while true; do {LINE}; sleep 60; done",
        '[[ n8 =~ n(.) ]]\ntorchrun --nproc_per_node ${BASH_REMATCH[1]} train.py --name "a b"',
        "N=$(python -c \"open('log', 'w'); print(8)\")\n" + LINE.replace("8", "$N"),
        f'[[ "${{BASH_SOURCE[0]##*/}}" == "${{0##*/}}" ]] && cd "$(dirname "$0")" && {LINE}',
    ],
)
def test_the_command_is_found_and_no_file_changes(text, dry_run):
    assert dry_run(text).words == TRAIN


def test_its_arguments_its_variables_and_its_folder_count(dry_run):
    text = '. ./env.sh; cd ..; OWN="$1" ./"a folder"/inner.sh'.replace(
        './"a folder"/', 'bash "$OLDPWD"/'
    )
    found = dry_run(text, "$(x); y", **{"env.sh": "export A=1; B=2", "inner.sh": LINE})
    assert {*found.words[:2]} == {"A=1", "OWN=$(x); y"}
    assert (found.words[2:], found.directory) == (TRAIN, os.path.dirname(os.getcwd()))


def test_a_file_that_it_writes_is_the_one_that_the_command_gets(dry_run):
    found = dry_run("N=3\ncat <<END >log\nstage: $N > 2\nEND\ntorchrun train.py --config=log")
    with open(found.words[-1].removeprefix("--config=")) as written:
        assert written.read() == "stage: 3 > 2\n"


def test_a_batch_job_has_the_nodes_of_its_header(dry_run):
    text = "#SBATCH --nodes=4\nsrun torchrun --nnodes $SLURM_NNODES train.py"
    assert dry_run(text, start=["sbatch"]).words[-4:-1] == ["torchrun", "--nnodes", "4"]


def test_a_python_that_srun_starts_is_one_of_many(dry_run):
    found = dry_run("sbatch <<END\nsrun -l python train.py\nEND")
    assert launch_in(found.words).ranks is None


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("echo no checkpoint; exit 3", "ended with code 3, and started no training: no checkpoint"),
        ("python prepare.py; exit 1", "started no training"),
        ("if then", "syntax error"),
        (f"{LINE}\r\n", "Windows line endings"),
        (f"{{\n{LINE}\n}} >log", "line 3 of .* redirects a group"),
        (f"({LINE}) 2>&1 >>log", "line 1 of .* redirects a group"),
        (f"for n in 1; do {LINE}; done >log", "redirects a group"),
        (f"eval '{{ {LINE}; }} >log'", "redirects a group"),
        ("while :; do :; done", "ran for over 1 s"),
    ],
)
def test_a_script_that_gives_no_command_is_refused(text, words, dry_run, monkeypatch):
    monkeypatch.setattr(shell_script, "MAX_SECONDS", 1)
    with pytest.raises(CheckError, match=words):
        dry_run(text)


def test_what_counts_as_a_shell_script(tmp_path):
    (bare := tmp_path / "train").write_text("#!/usr/bin/env bash\n")
    (python := tmp_path / "other").write_text("#!/usr/bin/env python\n")
    assert all(map(runs_a_shell, (["A=1", "sh", "x"], ["./x.sh"], [str(bare)])))
    assert not any(map(runs_a_shell, ([str(python)], ["python", "x.sh"], [str(tmp_path)], [])))
