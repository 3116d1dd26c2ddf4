"""Making an architecture's default config small, and free of random draws."""

import copy

import transformers

WIDTH, VOCABULARY, IMAGE_SIDE, LAYERS, HEADS = 32, 96, 32, 2, 2
HEAD_WIDTH = WIDTH // HEADS

# Each value, and the names that configs have for the setting.
_SMALL_VALUES = [
    (
        WIDTH,
        """hidden_size d_model n_embd embed_dim embedding_size embedding_dim word_embed_proj_dim emb_dim dim d_embed
        pooler_hidden_size pooler_output_size pooler_fc_size lru_width attention_hidden_size projection_dim
        input_embedding_size output_embedding_size cross_attention_hidden_size entity_emb_size
        shape_embed_dim pronunciation_embed_dim""",
    ),
    (
        48,
        """intermediate_size ffn_dim d_ff n_inner encoder_ffn_dim decoder_ffn_dim ffn_hidden_size hidden_dim dff d_inner
        moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size intermediate_size_mlp dim_ff
        moe_shared_expert_intermediate_size expert_ffn_hidden_size dense_intermediate_size mlp_dim feed_forward_size
        prefix_dense_intermediate_size expert_intermediate_size""",
    ),
    (
        LAYERS,
        """num_hidden_layers n_layer n_layers num_layers encoder_layers decoder_layers num_decoder_layers
        num_encoder_layers""",
    ),
    (
        HEADS,
        """num_attention_heads n_head n_heads num_heads num_key_value_heads num_kv_heads encoder_attention_heads
        decoder_attention_heads num_encoder_attention_heads num_decoder_attention_heads attention_heads
        linear_num_key_heads linear_num_value_heads index_n_heads""",
    ),
    (
        HEAD_WIDTH,
        """head_dim d_kv d_head dim_head kv_channels kv_lora_rank q_lora_rank v_head_dim index_head_dim qk_head_dim
        linear_key_head_dim linear_value_head_dim global_head_dim attention_head_dim mamba_d_head mamba_head_dim""",
    ),
    (HEAD_WIDTH // 2, "rotary_dim qk_rope_head_dim qk_nope_head_dim hidden_size_per_layer_input"),
    (8, "state_size mamba_d_state ssm_state_size chunk_size mamba_chunk_size attention_window"),
    (4, "num_experts num_local_experts n_routed_experts moe_num_experts mamba_n_heads mamba_num_heads"),
    (2, "num_experts_per_tok num_experts_per_token moe_topk moe_k top_k_experts"),
    (1, "n_group n_groups num_groups n_shared_experts topk_group first_k_dense_replace mamba_n_groups"),
    (0, "num_kv_shared_layers"),
    (64, "max_position_embeddings n_positions max_seq_len"),
    (IMAGE_SIDE, "image_size"),
    (VOCABULARY, "vocab_size src_vocab_size tgt_vocab_size decoder_vocab_size entity_vocab_size"),
    (VOCABULARY, "vocab_size_per_layer_input shape_vocab_size pronunciation_vocab_size"),
]
_SMALL = {name: value for value, names in _SMALL_VALUES for name in names.split()}
_NEEDED_IF_UNSET = {"num_key_value_heads", "num_experts_per_tok", "n_routed_experts", "num_experts", "head_dim"}
_NEEDED_IF_UNSET |= {"n_shared_experts", "vocab_size"}
_STAGE_WIDTHS = {"hidden_sizes", "embed_dims", "embed_dim", "neck_hidden_sizes"}


def _edited(config):
    config = copy.deepcopy(config)
    for name, value in _changes(config, _edited).items():
        setattr(config, name, value)
    return config


def _constructed(config):
    changes = _changes(config, _constructed)
    return type(config)(**{name: value for name, value in changes.items() if not _is_per_layer(config, name)})


def _is_per_layer(config, name):
    value = getattr(config, name)
    return isinstance(value, list) and len(value) == getattr(config, "num_hidden_layers", None)


def _changes(config, shrink):
    changes = {}
    for name, value in vars(config).items():
        if isinstance(value, transformers.PreTrainedConfig):
            changes[name] = shrink(value)
        elif (small := _small_value(config, name, value)) is not None:
            changes[name] = small
    return changes


def _small_value(config, name, value):
    """The value to give one setting, or None to leave it."""
    if name == "head_dim" and "qk_rope_head_dim" in vars(config):  # there, it is the width of the rotary part
        return _SMALL["qk_rope_head_dim"]
    if name in _SMALL and (type(value) is int or (value is None and name in _NEEDED_IF_UNSET)):
        return _SMALL[name]
    if type(value) is float and ("drop" in name or "jitter" in name):
        return 0.0
    if name.endswith(("_token_id", "_token_index")):
        is_needed = value is None and name == "pad_token_id"
        return 1 if is_needed or isinstance(value, list | tuple) or (value or 0) >= VOCABULARY else None
    if not isinstance(value, list | tuple) or not value:
        return None
    if name == "depths":
        return type(value)([1] * len(value))
    if name == "num_heads":
        return type(value)([HEADS] * len(value))
    if name in _STAGE_WIDTHS:
        return type(value)([width // 4 if width % 32 == 0 else width for width in value])
    if name.endswith("layer_types") or (_is_per_layer(config, name) and "num_hidden_layers" in vars(config)):
        return [value[0], next((other for other in value if other != value[0]), value[0])]
    return None


# To try in turn: some classes derive settings in their constructor, and others refuse them there.
CONFIG_MAKERS = [
    lambda kind: _edited(transformers.AutoConfig.for_model(kind)),
    lambda kind: _constructed(transformers.AutoConfig.for_model(kind)),
]
