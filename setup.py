"""Metadata. `patches/` installs as `mcore_gradfix.patches`, and a `.pth` file at the top."""

import re
from pathlib import Path

from setuptools import find_packages, setup
from setuptools.command.build_py import build_py

ROOT = Path(__file__).parent
VERSION = re.search(
    r'^__version__ = "(.+)"$', (ROOT / "mcore_gradfix/__init__.py").read_text("utf-8"), re.M
)[1]
PATCH_FOLDERS = {
    f"mcore_gradfix.patches.{name}": f"patches/{name.replace('.', '/')}"
    for name in find_packages("patches")
}
MEGATRON = ["megatron-core>=0.16"]
BRIDGE = ["mcore-bridge>=1.6.3", "peft"]


class BuildWithPth(build_py):
    def run(self):
        super().run()
        self.copy_file("mcore_gradfix/launch/mcore_gradfix.pth", self.build_lib)


setup(
    name="mcore-gradfix",
    version=VERSION,
    description="Fixes for silent gradient faults in pinned megatron-core and mcore-bridge",
    long_description=(ROOT / "README.md").read_text("utf-8"),
    long_description_content_type="text/markdown",
    python_requires=">=3.10",
    packages=[*find_packages(include=["mcore_gradfix", "mcore_gradfix.*"]), *PATCH_FOLDERS],
    package_dir=PATCH_FOLDERS,
    package_data={
        "mcore_gradfix": ["py.typed"],
        "mcore_gradfix.launch": ["*.pth"],
        "mcore_gradfix.check.inputs": ["*.bash"],
    },
    cmdclass={"build_py": BuildWithPth},
    entry_points={
        "console_scripts": ["mcore-gradfix = mcore_gradfix.cli:main"],
        "verl.plugins": ["mcore_gradfix = mcore_gradfix.launch.verl"],
    },
    # No upper bounds and old floors, so that no pin in a training image moves.
    install_requires=["cloudpickle>=2", "packaging>=20", "wrapt>=1.14"],
    extras_require={
        "megatron": MEGATRON,
        "bridge": BRIDGE,
        "deepspeed": ["deepspeed"],
        "te": ["transformer-engine[pytorch]"],
        "npu": ["torch-npu"],
        # Never for a training image: without its compiled parts, Transformer Engine makes
        # `import megatron.core` fail unless the CPU stack was installed first.
        # Our `.pth` file hides exactly this release of it from PEFT.
        "cpu": [
            *MEGATRON,
            *BRIDGE,
            "torch>=2.8",
            "transformer-engine==2.17.1",  # the release that every proof runs on
            # The frameworks import these without declaring them.
            *("datasets", "einops", "onnx", "onnxscript", "pillow", "pydantic", "triton"),
        ],
        "dev": [
            *("build", "hypothesis", "import-linter", "matplotlib", "mypy", "pytest", "ruff"),
            "setuptools>=64",
            *("hjson", "msgpack", "py-cpuinfo"),  # for the DeepSpeed releases that the tests add
        ],
    },
)
