"""Our hooks in `megatron.training`, which Megatron-LM's scripts and their forks go through."""

import functools
import itertools
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

from megatron.training import arguments, get_args, initialize, training, yaml_arguments

from ....compare.errors import CannotJudge
from . import samples
from .job import Assignment, Findings
from .shrinking import shrunk_settings
from .steps import take_over

TITLE, PACKAGES = "Megatron-LM", ("megatron-core", "transformer-engine")
_NOT_READ = {
    *("--save", "--load", "--pretrained-checkpoint", "--tensorboard-dir", "--data-cache-path"),
    *("--tokenizer-model", "--vocab-file", "--merge-file", "--data-args-path", "--wandb-save-dir"),
    *("--data-path", "--train-data-path", "--valid-data-path", "--test-data-path"),
}
_LISTS_OF_FILES = ("data_args_path", "per_split_data_args_path")


def accepted(words: Sequence[str], task: Assignment) -> list[str]:
    """A shell script that was given no paths leaves their flags without a value."""
    kept: list[str] = []
    for word, following in itertools.pairwise([*words, "--"]):
        if kept[-1:] == ["--tokenizer-type"] and not task.keeps_the_tokenizer:
            kept.append("NullTokenizer")
        elif not (word in _NOT_READ and following.startswith("--")):
            kept.append(word)
    return kept


def install(task: Assignment, survey: Findings) -> None:
    validate, build = arguments.validate_args, training.build_train_valid_test_datasets

    def validate_the_shrunk(args: Any, defaults: Any = None) -> Any:
        given = {name: value for name, value in vars(args).items() if value is not None}
        vars(args).update({**(defaults or {}), **given})
        vars(args).update(shrunk_settings(dict(vars(args)), task, survey))
        _name_some_data(args)
        return validate(args)

    def build_datasets(*args: Any, **kwargs: Any) -> Any:
        masks = get_args().create_attention_mask_in_dataloader
        found = samples.datasets(functools.partial(build, *args, **kwargs), task, survey, masks)
        if survey.made_up or not task.is_the_reference:
            get_args().dataloader_type = "single"
        return found

    _replace("validate_args", validate_the_shrunk, arguments, initialize)
    _replace("validate_yaml", _refuse_yaml, yaml_arguments, initialize)
    _replace("build_train_valid_test_datasets", build_datasets, training)
    for name in ("set_jit_fusion_options", "warmup_training_kernels"):  # they only warm kernels up
        _replace(name, lambda *args, **kwargs: None, training)
    if factory := getattr(arguments, "ArgumentGroupFactory", None):
        factory._get_field_docstrings = lambda *_: {}  # for --help, and slower than the steps
    take_over(training, task, survey, "--muon-tp-mode ")


def _replace(name: str, function: Callable[..., Any], *modules: ModuleType) -> None:
    for module in (each for each in modules if name in vars(each)):
        setattr(module, name, function)


def _name_some_data(args: Any) -> None:
    """Megatron opens a list of files before it builds a dataset, and wants data of one kind."""
    vars(args).update(dict.fromkeys(_LISTS_OF_FILES))
    args.split = None if args.train_data_path else "1,0,0"
    args.mock_data = not (args.data_path or args.train_data_path)


def _refuse_yaml(*_: Any, **__: Any) -> None:
    raise CannotJudge("check cannot shrink a job that has --yaml-cfg. Give its settings as flags")
