"""Ray, which verl and ms-swift's Ray mode start their ranks through."""

import os

from tests.support import run_python

DRIVER = """
import ray

@ray.remote
def state():
    import mcore_gradfix
    return str(mcore_gradfix.status()["ple_tp_average"].state)

ray.init(num_cpus=1, include_dashboard=False, _node_ip_address="127.0.0.1")
try:
    with_variable = state.options(runtime_env={"env_vars": {"MCORE_GRADFIX": "1"}})
    print(*ray.get([state.remote(), with_variable.remote()], timeout=120))
finally:
    ray.shutdown()
"""


def test_the_variable_reaches_workers_through_their_runtime_env():
    local = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    assert run_python(DRIVER, env={**os.environ, **local}).stdout.split()[-2:] == ["off", "waiting"]
