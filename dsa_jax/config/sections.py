"""The parts of a config.json that several families read alike."""

from dataclasses import replace
from typing import Any

from dsa_jax.config.fields import Fields
from dsa_jax.config.model import Drafter, DSparkConfig, IndexerConfig, MoeConfig, RopeConfig
from dsa_jax.config.rope import v4_ropes


def read_common(fields: Fields, *, may_tie: bool = False) -> dict[str, Any]:
    """Keywords for a `Config`."""
    fields.choice("hidden_act", "silu", "swish")
    fields.choice("attention_bias", False)
    fields.choice("mlp_bias", False)
    if not may_tie:
        fields.choice("tie_word_embeddings", False)
    if fields.get("quantization_config"):  # Both are read with the weights.
        fields.get("expert_dtype")
    return {
        "model_type": fields.get("model_type"),
        "vocab_size": fields.integer("vocab_size"),
        "hidden_size": fields.integer("hidden_size"),
        "num_layers": fields.integer("num_hidden_layers"),
        "stored_layers": stored_layers(fields),
        "heads": fields.integer("num_attention_heads"),
        "eps": fields.number("rms_norm_eps"),
        "max_positions": fields.integer("max_position_embeddings"),
        "eos_token_ids": fields.token_ids("eos_token_id"),
        "tied_embeddings": fields.choice("tie_word_embeddings", False, True),
    }


def read_v4_common(fields: Fields, *scorings: str, taps_outputs: bool) -> dict[str, Any]:
    """Keywords for a `V4Config`, but for those that give each layer its kind."""
    common = read_common(fields)
    heads = common["heads"]
    for key in "num_key_value_heads", "n_shared_experts", "n_group", "topk_group":
        fields.choice(key, 1)
    head_dim = fields.integer("head_dim")
    groups = fields.integer("o_groups")
    if heads * head_dim % groups:
        fields.refuse("o_groups", f"must divide num_attention_heads x head_dim = {heads} x {head_dim}")
    rope, compress_rope = v4_ropes(fields, head_dim)
    moe = replace(read_moe(fields, *scorings), swiglu_limit=fields.number("swiglu_limit"))
    return common | {
        "rope": rope,
        "moe": moe,
        "q_rank": fields.integer("q_lora_rank"),
        "head_dim": head_dim,
        "window": fields.integer("sliding_window"),
        "compress_rope": compress_rope,
        "indexer": read_indexer(fields, compress_rope),
        "output_groups": groups,
        "output_rank": fields.integer("o_lora_rank"),
        "streams": fields.integer("hc_mult"),
        "sinkhorn_rounds": fields.integer("hc_sinkhorn_iters"),
        "hc_eps": fields.number("hc_eps"),
        "drafter": read_drafter(fields),
        "dspark": read_dspark(fields, common["num_layers"], moe, taps_outputs=taps_outputs),
    }


def stored_layers(fields: Fields) -> int:
    """The checkpoint's number of layers, before any override."""
    stored = fields.stored.get("num_hidden_layers", fields.defaults["num_hidden_layers"])
    return stored if type(stored) is int else fields.integer("num_hidden_layers")


def read_drafter(fields: Fields) -> Drafter | None:
    keys = [key for key in ("num_nextn_predict_layers", "num_mtp_layers") if fields.has(key)]
    counts = [fields.integer(key, least=0) for key in keys]
    if fields.raw.get("dspark_block_size"):
        return "dspark"
    if counts and counts[0] == 0:
        return None
    return "mtp"


def read_dspark(fields: Fields, layers: int, moe: MoeConfig, *, taps_outputs: bool) -> DSparkConfig | None:
    """The config names the layers whose outputs the drafter reads, or else those whose inputs it does."""
    if not fields.get("dspark_block_size"):
        return None
    targets = fields.get("dspark_target_layer_ids")
    if not isinstance(targets, list | tuple) or not targets or any(type(n) is not int or n < 0 for n in targets):
        fields.refuse("dspark_target_layer_ids", "must be a list of layers' numbers")
    dropped = max(max(targets) + 1 - layers, 0)  # In a model that is cut short, it reads the last layers.
    experts = fields.integer_or("dspark_n_routed_experts", moe.experts)
    active = fields.integer_or("dspark_num_experts_per_tok", moe.active)
    if active > experts:
        fields.refuse("dspark_n_routed_experts", f"is fewer than the {active} that each token takes")
    return DSparkConfig(
        block_size=fields.integer("dspark_block_size"),
        noise_token=fields.integer("dspark_noise_token_id", least=0),
        taps=tuple(max(layer + taps_outputs - dropped, 0) for layer in targets),
        markov_rank=fields.integer("dspark_markov_rank"),
        moe=replace(moe, experts=experts, active=active),
    )


def read_moe(fields: Fields, *scorings: str) -> MoeConfig:
    """The first of `scorings` is the default."""
    fields.choice("topk_method", "noaux_tc")
    fields.choice("moe_layer_freq", 1)
    fields.choice("moe_router_dtype", "float32")
    spellings = "n_routed_experts", "num_local_experts", "num_experts"
    experts_key = next(filter(fields.has, spellings), spellings[0])
    experts = fields.integer(experts_key)
    active = fields.integer("num_experts_per_tok")
    if active > experts:
        fields.refuse("num_experts_per_tok", f"is more than {experts_key}={experts}")
    width = fields.integer("moe_intermediate_size")
    return MoeConfig(
        experts=experts,
        active=active,
        width=width,
        shared_width=width * fields.integer("n_shared_experts", 1),
        scoring=fields.choice("scoring_func", *scorings),
        normalise=fields.flag("norm_topk_prob", True),
        scale=fields.number("routed_scaling_factor"),
    )


def read_expert_groups(fields: Fields, moe: MoeConfig) -> MoeConfig:
    groups = fields.integer("n_group")
    kept = fields.integer("topk_group")
    size = moe.experts // groups
    if moe.experts % groups or (kept < groups and size < 2):
        fields.refuse("n_group", f"must divide n_routed_experts={moe.experts} into groups of at least 2")
    if kept > groups:
        fields.refuse("topk_group", f"is more than n_group={groups}")
    if kept * size < moe.active:
        fields.refuse("topk_group", f"leaves {kept * size} experts, fewer than num_experts_per_tok={moe.active}")
    return replace(moe, groups=groups, kept_groups=kept)


def read_indexer(fields: Fields, rope: RopeConfig) -> IndexerConfig:
    dim = fields.integer("index_head_dim")
    if dim < rope.dim:
        fields.refuse("index_head_dim", f"is less than the {rope.dim} channels that RoPE rotates")
    return IndexerConfig(heads=fields.integer("index_n_heads"), dim=dim, top_k=fields.integer("index_topk"), rope=rope)


def has_added_indexers(fields: Fields) -> bool:
    """Whether the config of a dense family has been given indexers."""
    keys = "index_topk", "index_n_heads", "index_head_dim"
    missing = [key for key in keys if not fields.has(key)]
    for key in keys:
        if missing and fields.has(key) and fields.raw[key] != fields.stored.get(key):
            fields.refuse(
                key, f"would have no effect on a dense model; to add indexers, also set {' and '.join(missing)}"
            )
    return not missing


def read_mlp_kinds(fields: Fields, layers: int, count_key: str, kind: str, other: str) -> tuple[bool, ...]:
    """Which layers have an MLP of `kind`: those listed, or else the first few."""
    if fields.has("mlp_layer_types"):
        return fields.per_layer("mlp_layer_types", layers, {kind: True, other: False})
    count = fields.integer(count_key, 3, least=0)
    return tuple(layer < count for layer in range(layers))
