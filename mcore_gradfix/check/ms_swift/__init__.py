"""Check a `megatron` command by running ms-swift's own trainer on a shrunk copy of the job.

`command_line` and `layouts` import no framework. The other modules need the CPU stack.
"""
