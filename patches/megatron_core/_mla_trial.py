"""Try latent attention's projections on one token, as one of two TP ranks."""

import functools
from collections.abc import Iterator
from typing import Any

from mcore_gradfix.patching import Examination, Unsupported, defined, faulty, fixed, target, unknown
from mcore_gradfix.patching.trial import Blank, Trial

CORE = "megatron.core.transformer.multi_latent_attention"
BRIDGE = "mcore_bridge.model.modules.multi_latent_attention"
_CLASS = "MLASelfAttention"
METHOD = f"{_CLASS}.get_query_key_value_tensors"


def finding_for(module: str, sp: bool = False) -> Examination:
    """With SP, it is asked only of a down-projection that TP splits."""
    return _finding(module, defined(module, METHOD), sp)


@functools.cache
def _finding(module: str, method: Any, sp: bool) -> Examination:
    # Without SP, mcore-bridge's runs only on a down-projection that TP splits. Its early
    # releases put that in the place of Megatron's.
    splits = (True,) if sp or method.__module__.startswith("mcore_bridge.") else (True, False)
    try:
        ranks = {_ranks_in_the_gradient(module, method, is_split, sp) for is_split in splits}
    except Unsupported as error:
        return unknown(str(error))
    if ranks == {1}:
        return faulty(f"{module} gives the rotary key one rank's gradient")
    if ranks == {2}:
        return fixed("this release sums the rotary key's gradient")
    return unknown(f"{module}.{METHOD} reduces the rotary key's gradient in an unknown way")


def _ranks_in_the_gradient(module: str, method: Any, is_split: bool, sp: bool) -> float:
    import torch

    def same(tensor: Any, *_: Any, **__: Any) -> Any:
        return tensor

    def summed(tensor: Any, *_: Any, **__: Any) -> Any:
        return 2 * tensor - tensor.detach()

    def rotary(*_: Any, **__: Any) -> Any:
        return torch.zeros(1)

    vars(rotary).update(get_rotary_seq_len=lambda *_: 1)
    tp, cp = Blank(size=lambda: 2), Blank(size=lambda: 1)
    with (
        torch.inference_mode(False),
        torch.autograd.graph.saved_tensors_hooks(same, same),  # or a checkpoint would count ours
        Trial(
            METHOD,
            {"all_reduce": lambda tensor, *_, **__: tensor.mul_(2)},
            apply_rotary_pos_emb=same,
            copy_to_tensor_model_parallel_region=summed,
            gather_from_tensor_model_parallel_region=lambda *_, **__: latent,
            scatter_to_sequence_parallel_region=same,
            get_pg_size=lambda group: group.size(),
            tensor_parallel=Blank(copy_to_tensor_model_parallel_region=summed),
        ) as trial,
    ):
        latent: Any = torch.ones(1, 1, 2, requires_grad=True)  # the latent, then the rotary key
        widths = ("kv_lora_rank", "qk_pos_emb_head_dim", "qk_head_dim", "v_head_dim")
        attention = trial.instance(
            target(module, _CLASS),
            config=Blank(
                rope_type="rope",
                sequence_parallel=sp,
                tensor_model_parallel_size=2,
                **dict.fromkeys(widths, 1),
            ),
            pg_collection=Blank(tp=tp, cp=cp),
            tp_group=tp,
            num_attention_heads_per_partition=1,
            q_head_dim=2,
            rotary_pos_emb=rotary,
            kv_layernorm=torch.nn.Identity(),
            linear_kv_down_proj=lambda _: (latent[..., :1] if is_split else latent, None),
            linear_kv_up_proj=lambda _: (torch.ones(1, 1, 2), None),
            linear_q_proj=lambda _: (torch.ones(1, 1, 2), None),
        )
        key = trial.copy(method)(attention, torch.ones(1, 1, 1))[1]
        custom = torch.autograd.function.BackwardCFunction
        if any(isinstance(node, custom) for node in _nodes(key.grad_fn)):  # it may reach a rank
            raise Unsupported(f"{METHOD} passes the rotary key through code that we do not know")
        return float(torch.autograd.grad(key.sum(), latent)[0][0, 0, 1])


def _nodes(node: Any) -> Iterator[Any]:
    if node is not None:
        yield node
        for earlier, _ in node.next_functions:
            yield from _nodes(earlier)
