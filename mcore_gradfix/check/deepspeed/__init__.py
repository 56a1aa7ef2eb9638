"""Does DeepSpeed apply the step that plain torch would, with this config?

`job`, `config`, `sources` and `flags` import no framework. Before any other module, call
`cpu.deepspeed.preload_deepspeed()`.
"""
