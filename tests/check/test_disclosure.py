"""No report repeats a value that is not known to decide the job."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mcore_gradfix.check.disclosure import shown_command, shown_options, without_withheld

SECRET = "s3cr3t"
JOB = ["NPROC_PER_NODE=4", "megatron", "sft", "--model", "Qwen/Qwen3-8B", "--lr=1e-5"]


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ([], ["--swanlab_token", SECRET]),
        ([], [f"--hub_token={SECRET}"]),
        ([], ["--hub_token", f"{SECRET}="]),
        ([], ["--model_kwargs", f'{{"api_key": "{SECRET}"}}']),
        ([], ["--dataset", f"https://example.invalid/data?signature={SECRET}"]),
        ([], ["--deepspeed", f'{{"wandb": {{"key": "{SECRET}"}}}}']),
        ([f"https_proxy=http://user:{SECRET}@example.invalid"], []),
        ([f"AWS_ACCESS_KEY_ID={SECRET}"], []),
    ],
    ids=str,
)
def test_the_job_is_shown_and_the_rest_is_not(before, after):
    shown = " ".join(shown_command([*before, *JOB, *after]))
    assert SECRET not in shown
    assert " ".join(JOB) in shown


@settings(derandomize=True, deadline=None, database=None)
@given(st.from_regex(r"[a-z]{1,8}_(key|pass|auth)", fullmatch=True))
def test_nor_under_a_name_that_nobody_foresaw(name):
    words = [f"{name.upper()}={SECRET}", *JOB, f"--{name}", SECRET]
    assert SECRET not in " ".join(shown_command(words))


def test_nor_where_another_library_quotes_it():
    words = [*JOB, "--token", SECRET]
    assert (
        without_withheld(f"unknown: ['--token', '{SECRET}']", words)
        == "unknown: ['--token', '***']"
    )


def test_nor_among_our_own_options():
    words = ["--set", f"comet.api_key={SECRET}", "--set", "zero_optimization.stage=2"]
    assert shown_options(words) == ["--set", "comet.api_key=***", *words[2:]]
