"""Reads a request's fields. One that is not known is refused, since ignoring it could change the answer."""

import json
import reprlib
from collections.abc import Collection, Mapping
from dataclasses import fields
from typing import Any

from dsa_jax.engine.checks import check_flag, refuse
from dsa_jax.engine.sampling_params import SamplingParams

SAMPLING = {field.name for field in fields(SamplingParams)}
# Other servers' features, which clients may send at the value that turns them off.
NEUTRAL = {
    "best_of": 1,
    "suffix": "",
    "min_tokens": 0,
    "min_new_tokens": 0,
    "skip_special_tokens": True,
    "spaces_between_special_tokens": True,
    "no_stop_trim": False,
    "include_stop_str_in_output": False,
    "use_beam_search": False,
    "add_generation_prompt": True,
    "continue_final_message": False,
    "separate_reasoning": True,
    "stream_reasoning": True,
    "return_routed_experts": False,
    "return_hidden_states": False,
    "store": False,
    "priority": 0,
}
VLLM_CONSTRAINTS = {"json": "json_schema", "regex": "regex", "structural_tag": "structural_tag"}
CONSTRAINTS = {"response_format", "structured_outputs", "guided_json", "guided_regex"}


def read_fields(name: str, raw: Any, known: Collection[str]) -> dict[str, Any]:
    """A null field counts as absent."""
    if not isinstance(raw, dict):
        raise ValueError(f"{name} must be a JSON object")
    given = {key: value for key, value in raw.items() if value is not None}
    for key, value in given.items():
        if key in known:
            continue
        if key not in NEUTRAL:
            raise ValueError(f"{name} has a field that is not supported: {reprlib.repr(key)}")
        if value != NEUTRAL[key] or type(value) is not type(NEUTRAL[key]):
            refuse(key, value, f"{json.dumps(NEUTRAL[key])}, since other values are not supported")
    return given


def flag(given: Mapping[str, Any], name: str, default: bool = False) -> bool:
    check_flag(name, value := given.get(name, default))
    return value


def required(given: Mapping[str, Any], name: str) -> Any:
    if name not in given:
        raise ValueError(f"{name} is required")
    return given[name]


def sampling_params(given: Mapping[str, Any], **settled: Any) -> SamplingParams:
    values = {name: given[name] for name in SAMPLING & given.keys()} | settled
    if isinstance(biases := values.get("logit_bias"), dict):  # JSON's keys are strings.
        values["logit_bias"] = {int(k) if k.isdecimal() and len(k) < 20 else k: bias for k, bias in biases.items()}
    outputs = read_fields("structured_outputs", given.get("structured_outputs", {}), VLLM_CONSTRAINTS)
    constraints = [
        (ours, outputs.get(theirs, given.get(f"guided_{theirs}"))) for theirs, ours in VLLM_CONSTRAINTS.items()
    ]
    for name, value in [*constraints, _response_format(given.get("response_format", {"type": "text"}))]:
        if value is not None and values.setdefault(name, value) != value:
            raise ValueError(f"{name} is given twice, with different values")
    return SamplingParams(**values)


def _response_format(raw: Any) -> tuple[str, Any]:
    match raw:
        case {"type": "text"}:
            return "json_schema", None
        case {"type": "json_object"}:
            return "json_schema", {"type": "object"}
        case {"type": "json_schema", "json_schema": {"schema": dict(schema)}}:
            return "json_schema", schema
        case {"type": "structural_tag"}:
            return "structural_tag", raw
    refuse(
        "response_format", raw, "a type of text, json_object, structural_tag, or json_schema with json_schema.schema"
    )
