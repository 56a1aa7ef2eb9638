"""Does DeepSpeed apply the step that plain torch would, with this config?

`sources`, `config`, `options`, `plan` and `job` import no framework. Before `training`, call
`cpu.deepspeed.preload_deepspeed()`.
"""
