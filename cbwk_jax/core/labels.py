"""What results and logs call a spec's arms and resources, named or not."""

from __future__ import annotations

from typing import Any

from cbwk_jax.core.specs import Spec

NULL_ARM = "(null)"


def arm_labels(spec: Spec) -> list[str]:
    return list(spec.arm_names or map(str, range(spec.n_arms)))


def action_labels(spec: Spec) -> list[str]:
    return arm_labels(spec) + [NULL_ARM] * spec.null_arm


def resource_labels(spec: Spec) -> list[str]:
    return list(spec.resource_names or (f"resource {k}" for k in range(spec.n_resources)))


def spelled(parameters: dict[str, Any]) -> str:
    return ", ".join(f"{key}={value}" for key, value in parameters.items())


def variant_name(family: str, parameters: dict[str, Any]) -> str:
    return f"{family}({spelled(parameters)})" if parameters else family
