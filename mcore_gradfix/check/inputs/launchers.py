"""What a command starts on each rank, and on how many ranks. No launcher is run."""

import dataclasses
import os
import re
from collections.abc import Callable, Mapping, Sequence

from ..errors import CheckError
from .command_line import ASSIGNMENT, ranks_of_the_job, variables_set_by
from .swift_command import read_swift_command

_PYTHON = re.compile(r"python[\d.]*")
_AS_MODULES = {
    "torch.distributed.run": ["torchrun"],
    "torch.distributed.launch": ["torchrun"],
    "accelerate.commands.launch": ["accelerate", "launch"],
    "llamafactory.cli": ["llamafactory-cli"],
}
_STARTS_EACH_RANK = {"srun", "mpirun", "mpiexec"}
_VISIBLE = ("CUDA_VISIBLE_DEVICES", "ASCEND_RT_VISIBLE_DEVICES")


@dataclasses.dataclass(frozen=True)
class Launch:
    program: str
    """A launcher whose own parser has yet to read `arguments`, or else "script" or "module"."""
    arguments: Sequence[str]
    """For the last two, they begin with the path or the name."""
    variables: Mapping[str, str]
    ranks: int | None = None
    """`None` if it is left to the number of devices."""

    @property
    def python_path(self) -> list[str]:
        folders = self.variables.get("PYTHONPATH", "").split(os.pathsep)
        return [os.path.abspath(each) for each in folders if each]

    @property
    def path(self) -> list[str]:
        """Where a script or a module looks for its imports first."""
        own = os.path.dirname(os.path.realpath(self.arguments[0]))
        return [own if self.program == "script" else os.getcwd(), *self.python_path]

    def then(self, program: str, arguments: Sequence[str], ranks: int | None) -> "Launch":
        if program == "script" and not os.path.isfile(arguments[0]):
            raise CheckError(f"there is no script {arguments[0]!r:.200}")
        return Launch(program, [*arguments], self.variables, ranks)


def launch_in(words: Sequence[str]) -> Launch | None:
    """Whatever comes before the launcher, such as `env` or `nohup`, only starts it."""
    if (swift := read_swift_command(words)) and swift.program == "swift":
        module = f"swift.cli.{swift.pipeline}"
        ranks = ranks_of_the_job({**os.environ, **swift.variables}) or 1
        return Launch("module", [module, *swift.words], swift.variables, ranks)
    for place, word in enumerate(words):
        name = "" if ASSIGNMENT.fullmatch(word) else os.path.basename(word)
        is_named_after_a_flag = place > 0 and words[place - 1] in ("-n", "--name")  # conda's
        if (_PYTHON.fullmatch(name) or name in _LAUNCHERS) and not is_named_after_a_flag:
            variables = variables_set_by(words[:place])
            start = Launch(name, words[place + 1 :], variables, _visible_devices(variables))
            launch = _LAUNCHERS.get(name, _python)(start)
            is_one_of_many = {*map(os.path.basename, words[:place])} & _STARTS_EACH_RANK
            if is_one_of_many and launch.program in ("script", "module"):
                return dataclasses.replace(launch, ranks=None)
            return launch
    return None


def _visible_devices(variables: Mapping[str, str]) -> int | None:
    listed = next(filter(None, (variables.get(name) for name in _VISIBLE)), "")
    return len(listed.split(",")) if listed else None


def _python(launch: Launch) -> Launch:
    words = [*launch.arguments]
    while words and words[0].startswith("-") and words[0] not in ("-m", "-c", "-"):
        del words[: 2 if words[0] in ("-W", "-X") else 1]
    if not words or words[0] in ("-c", "-") or words == ["-m"]:
        raise CheckError("check needs python to be given a script, or a module after -m")
    if words[0] != "-m":
        return launch.then("script", words, 1)
    if words[1] in _AS_MODULES:
        name, *first = _AS_MODULES[words[1]]
        return _LAUNCHERS[name](launch.then(name, [*first, *words[2:]], launch.ranks))
    return launch.then("module", words[1:], 1)


def _after(subcommand: str, launch: Launch) -> Sequence[str]:
    if [*launch.arguments[:1]] != [subcommand]:
        raise CheckError(f"check takes only `{launch.program} {subcommand}`")
    return launch.arguments[1:]


def _llamafactory(launch: Launch) -> Launch:
    ranks = ranks_of_the_job({**os.environ, **launch.variables}) or launch.ranks
    return launch.then("module", ["llamafactory.launcher", *_after("train", launch)], ranks)


def _accelerate(launch: Launch) -> Launch:
    _after("launch", launch)
    return launch


def _unread(launch: Launch) -> Launch:
    return launch


_LAUNCHERS: Mapping[str, Callable[[Launch], Launch]] = {
    **dict.fromkeys(("torchrun", "deepspeed", "trl"), _unread),
    **dict.fromkeys(("llamafactory-cli", "lmf"), _llamafactory),
    "accelerate": _accelerate,
}
