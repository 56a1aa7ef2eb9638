"""The engine serves a framework that it has never heard of, from its declaration alone."""

import pytest

from mcore_gradfix import GradfixError
from mcore_gradfix.patching import Hook
from mcore_gradfix.patching.declaration import service
from mcore_gradfix.patching.engine import Engine
from mcore_gradfix.patching.framework import Framework

from .toys import halve

TRAINER = """
class Trainer:
    def __init__(self):
        self.fixed_by = []

    def step(self):
        pass
"""


def framework_on(toy, name):
    def lifecycle(stages):
        def on_init(_, wrapped, model):
            wrapped(model)
            stages.when_ready(model)

        def on_step(_, wrapped, model):
            stages.in_step([model])

        hooks = {"Trainer.__init__": on_init, "Trainer.step": on_step}
        return service("all", hooks=tuple(Hook(toy.module, *each) for each in hooks.items()))

    (toy.folder / "leaf.py").write_text(TRAINER)
    model, step = (toy.module, "Trainer"), (toy.module, "Trainer.step")
    return Framework(name, model, lifecycle, step, lambda _: {}, lambda _: (), ())


def test_a_patch_gets_the_models_of_its_own_framework_alone(toy, capsys):
    def fix(context, model):
        model.fixed_by.append(context.name)
        context.changed_in(model, "mended", [type("Weight", (), {"requires_grad": True})])

    patches = [toy.patch(name=n, framework=n, hooks=(), fix_model=fix) for n in ("ours", "other")]
    toy.engine = Engine(lambda: patches, [framework_on(toy, "ours")])
    toy.apply()
    model = toy.load().Trainer()
    assert model.fixed_by == ["ours"]
    for _ in range(3):
        model.step()
    assert model.fixed_by == ["ours"] * 2  # once more, for layers that were added since
    assert capsys.readouterr().err == "[mcore_gradfix] ours: 1 parameter mended\n"


@pytest.fixture
def on_a_sibling(toy):
    """As Megatron-Bridge shares `megatron` with megatron-core."""
    hook = Hook(f"{toy.name}.bridge.peft", "gradient", halve)
    toy.declare(package=f"{toy.name}-bridge", hooks=(hook,))
    toy.load()
    return toy


def test_a_package_that_only_shares_a_namespace_is_not_installed(on_a_sibling):
    on_a_sibling.apply(strict=True)
    assert on_a_sibling.status.state == "not_needed"
    assert on_a_sibling.status.why.endswith("-bridge is not installed")


def test_once_it_is_a_missing_module_is_unsupported(on_a_sibling):
    (on_a_sibling.folder / "bridge").mkdir()
    with pytest.raises(GradfixError, match=r"bridge\.peft does not exist"):
        on_a_sibling.apply(strict=True)
