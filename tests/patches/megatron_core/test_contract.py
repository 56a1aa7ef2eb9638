from rigs.stacks import BASE
from tests.patches import contract
from tests.patches.backports import edit, replace

ROUTER, NEWEST = "megatron.core.transformer.moe.router", "mcore-0.21.0"
ATTACH = (ROUTER, "TopKRouter.attach_and_log_load_balancing_loss")
FSDP = "megatron.core.distributed.fsdp.src.megatron_fsdp.param_and_grad_buffer"


class Core(contract.Contract):
    suite, stack = "core", BASE


class TestAuxLossWithoutCount(Core):
    patch, state_with_the_fix = "aux_loss_without_count", "unsupported"

    def backport(self):
        line = "MoEAuxLossAutoScaler.set_loss_scale(loss_scale)"
        fixed = "MoEAuxLossAutoScaler.set_loss_scale(loss_scale / 128)"  # the case's tokens
        edit("megatron.core.pipeline_parallel.schedules", "forward_step_calc_loss", {line: fixed})


class TestAverageInCollective(Core):
    patch = "average_in_collective"


class TestDsaIndexer(Core):
    patch, fixed_on = "dsa_indexer", NEWEST


class TestExpertDpGroup(Core):
    patch, fixed_on = "expert_dp_group", NEWEST


class TestFsdpGradGroups(Core):
    patch, fixed_on, state_with_the_fix = "fsdp_grad_groups", NEWEST, "not_needed"
    reads = ((FSDP, "GradReducePipeline._bucket_group_gradient_reduce"),)


class TestGdnOutNormSum(Core):
    patch, fixed_on, state_with_the_fix = "gdn_out_norm_sum", NEWEST, "not_needed"


class TestGradNormShards(Core):
    patch, fixed_on = "grad_norm_shards", NEWEST
    reads = (
        ("megatron.core.tensor_parallel.layers", "param_is_not_tensor_parallel_duplicate"),
        contract.REDUCTION,
    )


class TestMoeAuxLossTokens(Core):
    patch, fixed_on, state_with_the_fix = "moe_aux_loss_tokens", NEWEST, "not_needed"
    reads = (ATTACH, (ROUTER, "get_tokens_per_expert_and_token_count"))


class TestMoeGlobalAuxLossDp(Core):
    patch, state_with_the_fix, reads = "moe_global_aux_loss_dp", "not_needed", (ATTACH,)

    def backport(self):
        dp = "(self.tp_dp_cp_group.size() / self.tp_cp_group.size())"
        edit(
            ROUTER,
            "TopKRouter._apply_global_aux_loss",
            {
                "probs = self.attach": f"global_aux_loss *= {dp}\nprobs = self.attach",
                "valid_token_count=local_num_tokens": f"valid_token_count=total_num_tokens / {dp}",
            },
        )


class TestMoeZLossTokens(Core):
    patch, fixed_on = "moe_z_loss_tokens", NEWEST  # of the fault that its case shows


class TestMtpLossTokens(Core):
    patch, fixed_on = "mtp_loss_tokens", NEWEST


class TestPeftMegatronLora(Core):
    patch = "peft_megatron_lora"
    reads = (("peft.tuners.lora.tp_layer", "LoraParallelLinear.forward"),)

    def backport(self):
        unpacked = "first = lambda out: out[0] if isinstance(out, tuple) else out\n"
        unpacked += "result = result + first(lora_B(first(lora_A(dropout(x))))) * scaling"
        edit(*self.reads[0], {"result = result + lora_B(lora_A(dropout(x))) * scaling": unpacked})


class TestTorchFsdp2PerToken(Core):
    patch, stack, state_with_the_fix = "torch_fsdp2_per_token", NEWEST, "not_needed"

    def backport(self):
        def scale_gradients(self, scaling_factor):
            for parameter in self.module.parameters():
                parameter.grad.mul_(float(scaling_factor) * self.process_group.size())

        module = "megatron.core.distributed.torch_fully_sharded_data_parallel"
        replace(module, "TorchFullyShardedDataParallel.scale_gradients", scale_gradients)


class TestSinkCpGrad(Core):
    suite, patch, state_with_the_fix = "engine", "sink_cp_grad", "not_needed"

    def backport(self):
        line = "torch.cuda.current_stream().wait_stream(cp_stream)"
        own = "output.view(cp_size, -1)[torch.arange(cp_size) != cp_group.rank()] = 0"
        edit(*self.targets[0], {line: f"{line}\n{own}"})
