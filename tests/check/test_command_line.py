"""Reading a `megatron` command, and shrinking its layout. `tests/ms_swift` runs the trainer."""

import json

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from mcore_gradfix.check import CheckError, Layout
from mcore_gradfix.check.inputs.layout import real_layout, validate
from mcore_gradfix.check.shrink.layout import shrunk_layout

from .inputs import parametrize, read_command, run_check

FLAGS = ["--model", "a b", "--lr", "1"]


@parametrize(
    "command",
    words=["NPROC_PER_NODE=4", "megatron", "pt", *FLAGS],
    pasted="# go\r\nNPROC_PER_NODE=4 \\\r\nmegatron pt \\ \n  --model 'a b' --lr 1 > log 2>&1 &",
    dangling="NPROC_PER_NODE=4 megatron pt --model 'a b' --lr 1 \\",
    started="nohup env NPROC_PER_NODE=4 /bin/megatron pt --model 'a b' --lr 1 | tee log",
    torchrun="torchrun --nproc_per_node 4 swift/cli/_megatron/pt.py --model 'a b' --lr 1",
    module="python -m torch.distributed.run --nproc-per-node=4 -m swift.cli._megatron.pt"
    " --model 'a b' --lr 1",
)
def test_a_command_as_people_write_it(command):
    found = read_command(command)
    assert (found.pipeline, found.words, found.variables) == ("pt", FLAGS, {"NPROC_PER_NODE": "4"})


def test_nothing_in_it_is_expanded():
    assert read_command("megatron sft --system '$(a) `b`' *").words == ["--system", "$(a) `b`", "*"]


@pytest.mark.parametrize("name", ["sft.yaml", "SFT.YAML", "sft.Yml"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_yaml_config_with_flags_after_it(encoding, name, tmp_path):
    text = "ENV:\r\n  NPROC_PER_NODE: 4\r\nmodel: größe\r\ndataset: [a, b]\r\nx: {y: 1}\r\n"
    (path := tmp_path / name).write_bytes(text.encode(encoding))
    found = read_command(["megatron", "sft", path, "--lr", "1"])
    assert " ".join(found.words) == '--model größe --dataset a b --x {"y": 1} --lr 1'
    assert found.variables == {"NPROC_PER_NODE": "4"}


def test_a_saved_run_names_its_own_trainer(tmp_path):
    saved = {"tensor_model_parallel_size": 2, "rlhf_type": "dpo"}
    (tmp_path / "args.json").write_text(json.dumps(saved))
    for name in (tmp_path, tmp_path / "args.json"):
        assert read_command([name]).pipeline == "rlhf"
        assert saved.items() <= read_command([name]).saved.values.items()


ALIASES = "a0: &a0 [1]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40))


@parametrize(
    ("words", "content", "cause"),
    nothing=("", "", "needs a command"),
    another=("make train", "", "record --cpu"),
    no_script=("bash train.sh", "", "there is no script train.sh"),
    export=("megatron export --model a", "", "not 'export'"),
    no_file=("megatron sft absent.yaml", "", "No such file"),
    broken=("megatron sft job.yaml", "a: [\n", "is not valid YAML"),
    a_list=("megatron sft job.yaml", "- a\n", "must map"),
    vast=("megatron sft job.yaml", ALIASES, "has over 10000 values"),
)
def test_what_is_no_job_is_refused_in_one_line(words, content, cause, tmp_path, capfd, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "job.yaml").write_text(content)
    code, output, errors = run_check(capfd, "--", *words.split())
    assert (code, output, errors.count("\n")) == (2, "", 1) and cause in errors


def test_our_flags_for_a_job_cannot_go_with_a_command(capfd):
    assert (
        "--tp cannot go with a command" in run_check(capfd, "--tp", 2, "--", "megatron", "sft")[2]
    )


def test_ranks_that_the_layout_does_not_divide():
    with pytest.raises(CheckError, match="does not divide the job's 6 ranks"):
        real_layout({"tensor_model_parallel_size": 4}, ranks=6)


@settings(derandomize=True, deadline=None, max_examples=200, database=None)
@given(
    st.fixed_dictionaries(dict.fromkeys(("tp", "cp", "dp", "pp", "ep"), st.sampled_from([1, 2, 8])))
)
def test_a_shrunk_layout_has_the_same_axes(sizes):
    real = Layout(**sizes)
    try:
        validate(real, max_ranks=None)
    except CheckError:
        assume(False)
    validate(tiny := shrunk_layout(real))
    assert [size > 1 for size in tiny.axes.values()] == [size > 1 for size in real.axes.values()]
    assert tiny.world_size <= real.world_size
    has_replicas = (each.world_size > each.pp * each.ep for each in (tiny, real))
    assert len({*has_replicas}) == 1
