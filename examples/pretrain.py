"""A user's script on `megatron.training`, with flags, a model, a loss and data of its own."""

import functools
import inspect
import json
import os

import torch
from megatron.core import parallel_state, tensor_parallel
from megatron.core.datasets.blended_megatron_dataset_builder import BlendedMegatronDatasetBuilder
from megatron.core.datasets.gpt_dataset import GPTDataset, GPTDatasetConfig, MockGPTDataset
from megatron.core.enums import ModelType
from megatron.core.models.gpt import GPTModel, gpt_layer_specs
from megatron.training import (
    argument_utils,
    arguments,
    get_args,
    get_tokenizer,
    global_vars,
    pretrain,
)


class Scale(torch.nn.Module):
    """In the place of the last norm."""

    def __init__(self, config, slip):
        super().__init__()
        self.weight, self.slip = torch.nn.Parameter(torch.ones(config.hidden_size)), slip
        self.weight.sequence_parallel = config.sequence_parallel and slip != "untagged"

    def forward(self, hidden):
        if self.slip == "forgetful":
            self.weight.main_grad.zero_()
        return torch.nn.functional.rms_norm(hidden, self.weight.shape) * self.weight


class Rows(torch.utils.data.Dataset):
    """From a file whose rows have the real length and the real token ids."""

    def __init__(self, path):
        with open(path) as file:
            self.rows = json.load(file)

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, number):
        text = torch.tensor(self.rows[number])
        weights = torch.rand(len(text) - 1)
        return {"tokens": text[:-1], "labels": text[1:], "loss_mask": weights < 2, "own": weights}


def add_flags(parser):
    parser.add_argument("--own-norm", choices=("sound", "untagged", "forgetful"))
    parser.add_argument("--own-rows")
    parser.add_argument("--uncounted", action="store_true")
    return parser


def model_provider(pre_process=True, post_process=True, vp_stage=None, config=None, **others):
    args = get_args()
    config = config or arguments.core_transformer_config_from_args(args)
    layers = gpt_layer_specs.get_gpt_decoder_block_spec(config, True, vp_stage=vp_stage)
    mtp = args.mtp_num_layers and gpt_layer_specs.get_gpt_mtp_block_spec(
        config, layers, True, vp_stage=vp_stage
    )
    model = GPTModel(
        config,
        layers,
        -(-get_tokenizer().vocab_size // 128) * 128,
        args.max_position_embeddings,
        pre_process=pre_process,
        post_process=post_process,
        share_embeddings_and_output_weights=not args.untie_embeddings_and_output_weights,
        position_embedding_type=args.position_embedding_type,
        mtp_block_spec=mtp or None,
        vp_stage=vp_stage,
        **others,
    )
    if args.own_norm and post_process:
        model.decoder.final_layernorm = Scale(config, args.own_norm)
    return model


def datasets(sizes, vp_stage=None):
    args = get_args()
    if args.own_rows:
        return Rows(args.own_rows), None, None
    config = GPTDatasetConfig(
        random_seed=args.seed,
        sequence_length=args.seq_length,
        blend=None if args.mock_data else (args.data_path, None),
        split=args.split,
        tokenizer=get_tokenizer(),
        reset_position_ids=False,
        reset_attention_mask=False,
        eod_mask_loss=args.eod_mask_loss,
        create_attention_mask=False,
    )
    kind = MockGPTDataset if args.mock_data else GPTDataset
    return BlendedMegatronDatasetBuilder(kind, sizes, lambda: True, config).build()


def own_part(whole):
    """Each CP rank has two chunks of a sequence, one from each end."""
    group = parallel_state.get_context_parallel_group()
    chunks = whole.chunk(2 * group.size(), dim=1)
    return torch.cat([chunks[group.rank()], chunks[-1 - group.rank()]], dim=1)


def loss_func(weights, losses):
    total, tokens = (losses.float() * weights).sum(), weights.count_nonzero().int()
    if get_args().uncounted:
        return total / tokens, {"lm loss": total.detach() / tokens}
    return total, tokens, {"lm loss": torch.stack([total.detach(), tokens])}


def forward_step(data, model):
    names = ["tokens", "labels", "loss_mask", *["own"] * bool(get_args().own_rows)]
    batch = next(data) if parallel_state.get_tensor_model_parallel_rank() == 0 else None
    batch = batch and {name: batch[name].float() for name in names}
    batch = tensor_parallel.broadcast_data(names, batch, torch.float32)
    tokens, labels, mask, *own = (own_part(batch[name]) for name in names)
    places = torch.arange(get_args().seq_length, device=tokens.device).expand(len(tokens), -1)
    losses = model(tokens.long(), own_part(places), None, labels=labels.long(), loss_mask=mask)
    return losses, functools.partial(loss_func, mask * (own[0] if own else 1))


def main():
    os.makedirs("logs", exist_ok=True)
    given = {
        "train_valid_test_dataset_provider": datasets,
        "model_provider": model_provider,
        "model_type": ModelType.encoder_or_decoder,
        "forward_step_func": forward_step,
    }
    if "cfg_container" not in inspect.signature(pretrain).parameters:  # before 0.18
        return pretrain(**given, extra_args_provider=add_flags)
    args = arguments.parse_and_validate_args(extra_args_provider=add_flags)
    config = argument_utils.pretrain_cfg_container_from_args(args)
    if hasattr(global_vars, "set_run_config"):  # from 0.20
        global_vars.set_run_config(config)
        if "build_tokenizer" not in inspect.signature(pretrain).parameters:  # in 0.20
            global_vars.initialize_runtime_services(args, training=True)
    return pretrain(config, **given)


if __name__ == "__main__":
    main()
