"""`mcore-gradfix record` and `diff`, and recordings as they come back from people."""

import json
import os
import shlex
import shutil
import sys
from pathlib import Path

import pytest

import mcore_gradfix
from mcore_gradfix import cli
from mcore_gradfix.diff import diff
from tests.ms_swift.launch import free_port
from tests.support import run, run_python

from .support import record, wrong
from .train import Script

COMMAND = Path(sys.executable).with_name("mcore-gradfix")
STORED = Path(__file__).with_name("version-1")
"""`Script("tp")` on two ranks, recorded in version 1 of the format. Never write it again."""

TINY = """
import sys, torch
model = torch.nn.Linear(4, 4)
model(torch.ones(4)).sum().backward()
torch.optim.SGD(model.parameters()).step()
sys.exit(7)
"""


@pytest.fixture(scope="module")
def one(tmp_path_factory):
    return record(tmp_path_factory.mktemp("one"), Script(steps=2), steps=2)


@pytest.fixture
def command(capsys):
    def call(*arguments):
        try:
            code = cli.main([*map(str, arguments)])
        except SystemExit as end:
            code = end.code
        return code, *capsys.readouterr()

    return call


@pytest.mark.full
def test_a_fault_under_torchrun_is_recorded_and_named(one, tmp_path):
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    launch += ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    variables = {**os.environ, "FAULT": "factor", "GLOO_SOCKET_IFNAME": "lo"}
    script, options = Path(__file__).with_name("train.py"), ("--unpatched", "--steps", "2")
    run(COMMAND, "record", "a b", *options, "--", *launch, script, cwd=tmp_path, env=variables)
    assert [*wrong(diff(one, tmp_path / "a b"))] == ["blocks.1.up.weight", "blocks.1.up.bias"]


def test_diff_prints_its_report_where_there_is_no_torch(one, tmp_path):
    code = f"""
import sys; sys.modules["torch"] = sys.modules["numpy"] = None
from mcore_gradfix.cli import main
sys.exit(main(["diff", {str(one)!r}, {str(record(tmp_path, Script(fault="factor")))!r}]))
"""
    lines = [" ".join(line.split()) for line in run_python(code, exit_code=1).stdout.splitlines()]
    assert "blocks.*.up.weight (2) 1.100 1.0e-01 !" in lines
    assert lines[lines.index("DIFFERENT: the runs part in step 1.") + 1].startswith("Next do not")


def test_the_variable_alone_records_a_job_that_ends_early_and_keeps_its_exit_status(tmp_path):
    variables = {"MCORE_GRADFIX_RECORD": str(tmp_path), "MCORE_GRADFIX_RECORD_STEPS": "3"}
    done = run_python(TINY, env={**os.environ, **variables}, exit_code=7)
    assert f"record: 1 step written to {tmp_path}" in done.stderr
    assert diff(tmp_path, shutil.copytree(tmp_path, tmp_path / "copy")).verdict == "not_judged"


@pytest.mark.parametrize(("options", "state"), [((), "waiting"), (["--unpatched"], "off")])
def test_record_passes_on_the_exit_status_and_patches_unless_told_not_to(options, state, tmp_path):
    code = "import mcore_gradfix as m; print(m.status()['expert_dp_group'].state); exit(7)"
    done = run(COMMAND, "record", tmp_path, *options, "--", sys.executable, "-c", code, exit_code=7)
    assert done.stdout == f"{state}\n"


def test_a_script_that_calls_apply_is_still_recorded_and_does_not_pass_for_unpatched(one, tmp_path):
    def work():
        os.environ["MCORE_GRADFIX"] = "0"
        mcore_gradfix.apply()
        Script()()

    report = diff(one, record(tmp_path, work))
    assert report.warnings == ("B: it was to run unpatched, but its script turned patches on",)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("OUT", "needs a folder and a command"),
        ("OUT --", "needs a folder and a command"),
        ("OUT python train.py", "needs a folder and a command"),
        ("OUT --steps 0 -- true", "--steps must be at least 1"),
        ("OUT --from-step 0 -- true", "--from-step must be at least 1"),
        ("OUT --unpatched --skip lora_tp_sync -- true", "--unpatched cannot go with --skip"),
        ("ONE -- true", "already holds a recording"),
        ("ONE/rank-00000.jsonl -- true", "cannot make the folder"),
    ],
)
def test_record_refuses_before_it_runs_anything(arguments, message, one, tmp_path):
    words = arguments.replace("OUT", str(tmp_path)).replace("ONE", str(one)).split()
    assert message in run(COMMAND, "record", *words, exit_code=2).stderr


@pytest.mark.parametrize(
    "arguments",
    [{"record": 3}, {"record": ""}, {"record_steps": 2}, {"record": "x", "record_steps": 0}],
)
def test_apply_refuses_what_is_no_folder_or_no_number_of_steps(arguments):
    with pytest.raises((TypeError, ValueError), match="record"):
        mcore_gradfix.apply(**arguments)


def test_a_recording_in_version_1_of_the_format_matches_a_new_one(one, command):
    code, printed, _ = command("diff", one, STORED, "--steps", 1, "--json")
    found = json.loads(printed)
    assert (code, found["schema_version"], found["verdict"]) == (0, 1, "matches")
    assert len(found["tensors"]) >= 24
    assert found["b"]["ranks"] == 2


def test_one_in_version_2_brings_its_updates_and_its_noise_floor(one):
    report = diff(STORED.with_name("version-2"), one, steps=1)  # never write it again either
    assert report.ok and report.has_noise_floor and report.updates and report.clipping


def test_a_file_takes_under_two_kilobytes_for_each_tensor_and_step(one):
    assert (one / "rank-00000.jsonl").stat().st_size < 2 * 26 * 2000


@pytest.fixture
def copy(tmp_path):
    return Path(shutil.copytree(STORED, tmp_path / "copy"))


def edit(change, name="rank-00001.jsonl"):
    return lambda folder: (folder / name).write_bytes(change((folder / name).read_bytes()))


def without_line(number):
    return edit(
        lambda data: b"".join(x for n, x in enumerate(data.splitlines(True)) if n != number)
    )


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (shutil.rmtree, "does not exist"),
        (lambda folder: [path.unlink() for path in folder.iterdir()], "holds no recording"),
        (lambda folder: (folder / "rank-00001.jsonl").unlink(), "lacks 1 of its 2 ranks: 1."),
        (lambda f: shutil.copy(f / "rank-00001.jsonl", f / "rank-00001 (1).jsonl"), "two files"),
        (edit(lambda data: b""), "it is empty"),
        (edit(lambda data: data[: len(data) // 2]), "is cut off"),
        (without_line(2), "is cut off"),
        (without_line(1), "a step is missing"),
        (without_line(0), "is not a recording"),
        (edit(lambda data: b"\x80\x04pickle"), "damaged"),
        (edit(lambda data: b"[" * 10**6), "damaged"),
        (edit(lambda data: data.replace(b'"version":1', b'"version":3')), "upgrade it"),
        (edit(lambda data: data.replace(b'"world_size":2', b'"world_size":4')), "different jobs"),
        (edit(lambda data: data.replace(b'"rank":1', b'"rank":"1"')), "damaged"),
        (edit(lambda data: data.replace(b'"dtype":"fp32"', b'"dtype":"fp3"')), "damaged"),
        (edit(lambda data: data.replace(b',1,"', b',1,"AAAAAAAA', 1)), "is not whole"),
    ],
)
def test_a_recording_that_is_not_whole_is_refused_with_the_cause(
    one, copy, command, damage, message
):
    damage(copy)
    code, printed, error = command("diff", one, copy, "--json")
    assert (code, json.loads(printed)["verdict"]) == (2, "not_judged")
    assert message in error
    assert str(copy) in error


def test_a_job_that_ended_before_the_other_is_cut_off(one, copy, command):
    for name in ("rank-00000.jsonl", "rank-00001.jsonl"):
        edit(lambda data: data.replace(b'"steps":1', b'"steps":2'), name)(copy)
    code, printed, _ = command("diff", one, copy)
    assert (code, "has 1, since its job ended before 2" in " ".join(printed.split())) == (2, True)
    assert command(*shlex.split(printed.splitlines()[-1])[1:])[0] == 0


def test_a_folder_is_not_compared_with_itself(one, command):
    assert command("diff", one, f"{one}/")[0] == 2


def test_a_recording_that_went_through_windows_gives_the_same_report(one, copy):
    expected = diff(one, copy)
    edit(lambda data: b"\xef\xbb\xbf" + data.replace(b"\n", b"\r\n") + b"\r\n")(copy)
    (copy / "._rank-00001.jsonl").write_bytes(b"\0")
    assert diff(one, copy).to_json() == expected.to_json()


def test_a_name_cannot_steer_the_terminal_or_forge_a_verdict(tmp_path, command):
    for name, fault in (("a", None), ("b", "factor")):
        record(tmp_path / name, Script(fault=fault))
        forged = rb"up.weight\u001b[2J\nMATCH"
        edit(lambda d, x=forged: d.replace(b"up.weight", x), "rank-00000.jsonl")(tmp_path / name)
    assert len(wrong(diff(tmp_path / "a", tmp_path / "b"))) == 2
    _, printed, _ = command("diff", tmp_path / "a", tmp_path / "b")
    assert "\x1b" not in printed
    assert "\nMATCH" not in printed


SAVING = """
import torch
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Embedding(9, 16), torch.nn.Linear(16, 9)).bfloat16()
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for step in range(5):
    model(torch.arange(9)).float().square().sum().backward()
    optimizer.step()
    optimizer.zero_grad()
print("saved", model[1].weight.sum().item())
"""


def recorded(folder, *flags, **options):
    job = (sys.executable, "-c", SAVING)
    return run(COMMAND, "record", folder, "--unpatched", *flags, "--", *job, **options)


@pytest.mark.full
def test_the_noise_floor_takes_a_run_that_ends_early_and_leaves_the_real_one_alone(tmp_path):
    assert recorded(tmp_path / "a", "--noise-floor").stdout.count("saved") == 1
    report = diff(tmp_path / "a", record(tmp_path / "b", lambda: exec(SAVING)))
    assert report.ok and report.has_noise_floor
    assert {each.error for each in report.tensors} == {0}
    assert "already holds" in recorded(tmp_path / "a", "--noise-floor", exit_code=2).stderr


@pytest.mark.full  # the test above runs the same disturbed job
def test_a_noise_floor_is_added_to_a_recording_with_one_run(tmp_path):
    first, second = (record(tmp_path / name, lambda: exec(SAVING)) for name in "ab")
    assert recorded(first, "--noise-floor").stdout == ""
    assert diff(first, second).has_noise_floor
