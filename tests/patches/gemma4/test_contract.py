from tests.patches import contract


class TestGemma4NormTpAverage(contract.Contract):
    suite, patch, stack = "gemma4", "gemma4_norm_tp_average", "transformers-5.12.1"
    reads = (
        ("mcore_bridge.model.mm_gpts.gemma4", "Gemma4TextGPTModel.forward"),
        contract.REDUCTION,
    )
