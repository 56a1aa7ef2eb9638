"""Train a small job on DeepSpeed's engine and in plain torch, and read the steps that were applied.

`job` imports no framework. Before `training`, call `cpu.deepspeed.preload_deepspeed()`.
"""
