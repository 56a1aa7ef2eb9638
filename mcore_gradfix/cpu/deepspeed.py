"""Import any DeepSpeed release on its own CPU accelerator. It needs no emulated device."""

import contextlib
import importlib
import io
import logging
import os
import sys
import warnings


def preload_deepspeed() -> None:
    import numpy
    from torch.distributed.elastic.agent.server import api
    from torch.distributed.elastic.utils.distributed import get_socket_with_port

    os.environ.update(DS_ACCELERATOR="cpu", TORCHDYNAMO_DISABLE="1")
    os.environ["LOCAL_SIZE"] = "1"  # or it runs numactl to count its devices
    # 0.14 imports two names that numpy and torch have dropped, and trains without them.
    vars(numpy).setdefault("BUFSIZE", io.DEFAULT_BUFFER_SIZE)
    vars(api).setdefault("_get_socket_with_port", get_socket_with_port)
    with warnings.catch_warnings(), contextlib.redirect_stdout(io.StringIO()):
        warnings.simplefilter("ignore")
        importlib.import_module("deepspeed")
        importlib.import_module("torch._dynamo")  # or each rank does, for its optimizer
    warnings.filterwarnings("ignore", module=r"torch\.distributed\.")  # deprecations
    logging.getLogger("DeepSpeed").setLevel(logging.ERROR)
    # Its shared-memory all-reduce would compile for minutes. gloo does the same job.
    vars(sys.modules["deepspeed.comm.torch"]).update(build_shm_op=lambda: None)
