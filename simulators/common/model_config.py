"""Reading a model's config.json."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from opledger.core.errors import InputError
from opledger.core.workload import Quantization
from opledger.documents.paths import near_miss
from opledger.storage.files import replacing

_MAX_CONFIG_BYTES = 2**24


@dataclass(frozen=True)
class ModelConfig:
    """A model's config.json, as `text` and as `values`."""

    path: Path
    text: str
    values: Mapping[str, Any]

    @classmethod
    def read(cls, directory: Path) -> "ModelConfig":
        path = directory if directory.suffix == ".json" and directory.is_file() else directory / "config.json"
        try:
            if path.stat().st_size > _MAX_CONFIG_BYTES:
                raise InputError(f"{path} is larger than {_MAX_CONFIG_BYTES >> 20} MiB, so it is no model's config")
            values = json.loads(path.read_bytes())
        except OSError as error:
            cause = error.strerror + near_miss(path if directory.exists() else directory) if error.strerror else error
            raise InputError(f"a model is a directory with a config.json, but {path}: {cause}") from None
        except (ValueError, RecursionError) as error:
            raise InputError(f"{path} is not JSON: {error}") from None
        if not isinstance(values, dict) or not isinstance(values.get("model_type"), str):
            raise InputError(f"{path} has no model_type, so it does not say what architecture the model has")
        # A simulator may rely on the order of keys, so they are kept as they came.
        return cls(path, json.dumps(values, indent=1) + "\n", values)

    @property
    def digest(self) -> str:
        return hashlib.sha256(self.text.encode()).hexdigest()[:16]

    @property
    def _language(self) -> Mapping[str, Any]:
        nested = self.values.get("text_config")
        return nested if isinstance(nested, dict) else self.values

    def kv_bytes_per_token(self, tp: int) -> int:
        """What one rank caches of a token in all layers, in bf16. Latent attention needs less."""
        names = ("num_hidden_layers", "num_attention_heads", "hidden_size")
        layers, heads, width = sizes = [self._language.get(name, 0) for name in names]
        if not all(type(size) is int and size > 0 for size in sizes):
            raise InputError(f"{self.path} must give {', '.join(names)} for the engine's KV cache to be sized")
        # Where the file is silent, a model's class may have a default that is larger than width / heads.
        dim = self._language.get("head_dim") or max(width // heads, 128)
        return int(4 * layers * dim * -(-(self._language.get("num_key_value_heads") or heads) // tp))

    def check_heads(self, tp: int) -> None:
        """Each rank needs whole heads. KV heads may instead be repeated, over a whole number of ranks each."""
        heads, kv_heads = (self._language.get(f"num_{kind}_heads") for kind in ("attention", "key_value"))
        if type(heads) is int and heads % tp:
            raise InputError(f"TP {tp} does not divide the {heads} attention heads of {self.path}")
        if type(kv_heads) is int and kv_heads > 0 and kv_heads % tp and tp % kv_heads:
            raise InputError(
                f"TP {tp} neither divides the {kv_heads} KV heads of {self.path} nor is a multiple of them"
            )

    @property
    def quantization(self) -> Quantization:
        """W8A8 for a checkpoint with 8-bit weights and activations. That includes fp8, which no row can be in."""
        stated = self.values.get("quantization_config")
        if not stated:
            return "none"
        method = str(stated.get("quant_method") if isinstance(stated, dict) else stated).lower()
        groups = stated.get("config_groups") if isinstance(stated, dict) else None
        schemes = [each for each in groups.values() if isinstance(each, dict)] if isinstance(groups, dict) else []
        parts = [scheme.get(part) for scheme in schemes for part in ("weights", "input_activations")]
        eight_bits = parts and all(isinstance(part, dict) and part.get("num_bits") == 8 for part in parts)
        if eight_bits or method in ("fp8", "w8a8", "w8a8_int8", "w8a8_dynamic"):
            return "w8a8"
        raise InputError(
            f"{self.path} is quantised by {method}, which cannot be measured; give --quantization none or w8a8"
        )

    def copy_to(self, directory: Path) -> Path:
        """Writes the config alone into `directory`. TensorCast refuses links, and files that others may write."""
        directory.mkdir(parents=True, exist_ok=True)
        directory.chmod(0o755)
        with replacing(directory / "config.json") as scratch:
            scratch.write_text(self.text, encoding="utf-8")
            scratch.chmod(0o644)
        return directory.resolve()
