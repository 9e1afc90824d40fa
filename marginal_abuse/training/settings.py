# SHIM
from typing import Any

from marginal_abuse.training import parsing


def resolve(*layers: Any) -> dict[str, Any]:  # SHIM: use parsing.resolve
    settings = parsing.resolve(layers).to_dict()
    return {key: settings[key] for key in ("seed_everything", "trainer", "model", "data")}
