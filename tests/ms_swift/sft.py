"""ms-swift's own `megatron sft` entry, on the CPU stack. Nothing here turns a patch on."""

from mcore_gradfix import cpu

if __name__ == "__main__":
    cpu.preload("transformer_engine.pytorch")
    from swift.megatron import megatron_sft_main

    megatron_sft_main()
