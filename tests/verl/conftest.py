import os

# Before anything imports them. Ray would otherwise start itself when some of its functions run.
os.environ.update(HF_HUB_OFFLINE="1", RAY_ENABLE_AUTO_CONNECT="0", RAY_USAGE_STATS_ENABLED="0")
