"""The plug-in through which `from_pretrained` reads 8-bit tensors straight into 8-bit layers.

transformers finds the files, places the tensors, stacks experts and ties weights. It makes up what
is missing, and leaves shapes and dtypes to the plug-in, which therefore checks all three.
"""

import contextlib
import math
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor
from transformers.quantizers.auto import register_quantization_config, register_quantizer
from transformers.quantizers.base import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from rabbet.hf import _stored_layers
from rabbet.hf._experts import Experts, is_plain_experts
from rabbet.hf._files import (
    buffers_as_parameters,
    read_headers,
    read_tensors,
    stored_keys,
    with_scales,
)
from rabbet.hf._layers import is_plain_linear, weight_by_output
from rabbet.hf._read_config import Form, read_layout
from rabbet.hf._save import keep_wrapper_in_pickles
from rabbet.hf._stored_layers import STORED_DTYPES, lacking
from rabbet.hf._write_config import describe
from rabbet.nn import _swap
from rabbet.nn._linear import QuantizedLinear, empty_linear
from rabbet.nn._schemes import DTYPES, Quantized
from rabbet.nn._stored import check_scales
from rabbet.nn._swap import some

_OP = "rabbet.hf.load_w8a8"

# A name of our own leaves transformers' handling of "compressed-tensors" as it is for other
# callers. It is never saved.
_METHOD = "rabbet-w8a8"


def request(quantization_config: Any, key_mapping: dict[str, str] | None) -> dict[str, Any]:
    """What to put in a config, in place of its `quantization_config`, to select the plug-in."""
    read_layout(quantization_config)
    return {"quant_method": _METHOD, "stored": quantization_config, "key_mapping": key_mapping}


@register_quantization_config(_METHOD)
class _Request(QuantizationConfigMixin):
    def __init__(self, quant_method: Any, stored: dict[str, Any], key_mapping: Any) -> None:
        self.quant_method = quant_method
        self.stored = stored
        self.key_mapping = key_mapping


@register_quantizer(_METHOD)
class Loader(HfQuantizer):
    quantization_config: _Request

    @property
    def is_trainable(self) -> bool:
        return False

    def is_serializable(self) -> bool:
        return False

    def param_needs_quantization(self, model: Any, param_name: str, **kwargs: Any) -> bool:
        # For weights that are stored in 8 bits, True has one effect: transformers skips its check
        # of the shape, which would refuse a scale of one element.
        return True

    def param_element_size(self, model: Any, param_name: str, param: Tensor) -> float:
        layer, _, role = param_name.rpartition(".")
        is_8_bit = layer in self._layers and role in self._layers[layer]._weights
        return 1 if is_8_bit else param.element_size()

    def _process_model_before_weight_loading(self, model: Any, **kwargs: Any) -> None:
        self._headers = read_headers(_OP, kwargs["checkpoint_files"])
        self._layout = read_layout(self.quantization_config.stored)
        listed = {f"{name}.weight" for name in self._layout.layer_names}
        keys = sorted(self._headers.keys() | listed)
        key_mapping = self.quantization_config.key_mapping
        self._aliases = stored_keys(model, keys, key_mapping, self._layout.scale_suffix)
        tied = {*model.all_tied_weights_keys, *model.all_tied_weights_keys.values()}
        self._layers: dict[str, Quantized] = {}
        self._static_experts: set[str] = set()
        for name, module in list(model.named_modules()):
            layer: Quantized | None = None
            if is_plain_linear(module) and f"{name}.weight" not in tied:
                layer = self._empty_linear(model, name, module)
            elif is_plain_experts(module):
                layer = self._empty_experts(model, name, module)
            if layer is not None:
                self._check_stored(name, layer)
                _swap.hand_over(module, layer)
                model.set_submodule(name, layer)
                self._layers[name] = layer
        self._until_finished = contextlib.ExitStack()
        self._until_finished.enter_context(buffers_as_parameters(model))
        self._expected = {
            name: (tuple(tensor.shape), tensor.is_floating_point())
            for name, tensor in model.state_dict().items()
        }

    def _stored(self, key: str) -> list[str]:
        """The tensors in the files that make up this one of the model."""
        return [each for each in self._aliases[key] if each in self._headers]

    def _form(self, model: Any, name: str, module: Any, *roles: str) -> tuple[Form | None, bool]:
        """What the config says of a layer, and whether the files hold its weights in floats."""
        keys = [f"{name}.{role}" for role in roles]
        names = [name, *(each.removesuffix(".weight") for k in keys for each in self._aliases[k])]
        dtypes = {self._headers[each].dtype for key in keys for each in self._stored(key)}
        is_float = dtypes.isdisjoint(STORED_DTYPES.values())
        return self._layout.form(model, names, module, is_float), is_float

    def _empty_linear(self, model: Any, name: str, linear: Any) -> QuantizedLinear | None:
        form, _ = self._form(model, name, linear, "weight")
        if form is None:
            return None
        out_features, in_features = weight_by_output(linear).shape
        layer = empty_linear(in_features, out_features, linear.bias is not None, form.scheme)
        layer._symmetric = form.symmetric
        if form.static:
            with torch.device("meta"):
                layer.input_scale = torch.empty(1, dtype=torch.float32)
                # transformers casts a stored float to the dtype of the tensor that it replaces, and
                # leaves integers as they are. So a float here lets `finish` see a wrong dtype.
                layer.input_zero_point = None if form.symmetric else torch.empty(1)
        return layer

    def _empty_experts(self, model: Any, name: str, original: Any) -> Experts | None:
        form, is_float = self._form(model, name, original, *Experts._weights)
        # Writers that hold experts in one tensor leave them float without listing them.
        if form is None or is_float:
            return None
        if not form.symmetric:
            raise ValueError(
                f"{_OP}: input_activations.symmetric is false for {name}; expected true."
            )
        if form.static:
            self._static_experts.add(name)
            ignored = model._keys_to_ignore_on_load_unexpected or ()
            model._keys_to_ignore_on_load_unexpected = {*ignored, r"\.experts\..*\.input_scale$"}
        return Experts(original, form.scheme)

    def _check_stored(self, name: str, layer: Quantized) -> None:
        suffix = self._layout.scale_suffix
        for role in layer._weights:
            if not (keys := self._stored(f"{name}.{role}")):
                raise lacking(_OP, [f"{name}.{role}"])
            for key in keys:
                _stored_layers.check_dtype(self._headers[key], layer.scheme)
            # Newer releases of transformers join or rename weights as they save them, but not their
            # scales. `finish` checks those.
            is_apart = not any(key + suffix in self._headers for key in keys)
            if is_apart and self._stored(f"{name}.{role}_scale"):
                continue
            for key in keys:
                _stored_layers.check_scale(_OP, self._headers, key, layer.scheme, suffix)
            if isinstance(layer, Experts):
                shape = getattr(layer, role).shape
                _stored_layers.check_experts(self._headers, keys, shape, suffix)

    def update_weight_conversions(self, weight_conversions: list[Any], *_: Any) -> list[Any]:
        self._original_conversions = weight_conversions
        return with_scales(weight_conversions, self._layout.scale_suffix)

    def finish(self, model: Any, missing: Collection[str], unexpected: Collection[str]) -> None:
        """Check what was read, and leave a model like one from `quantize_model`."""
        self._until_finished.close()
        # A save runs these rules backwards, and names the scales itself.
        used = model._weight_conversions
        model._weight_conversions = [each for each in used if each in self._original_conversions]
        if missing:
            raise lacking(_OP, sorted(missing))
        endings = tuple(f".{role}_scale" for role in ("weight", *Experts._weights))
        if stray := [name for name in unexpected if name.endswith(endings)]:
            raise ValueError(
                f"{_OP}: the weights have {some(stray)}; expected scales only for untied linear "
                "layers and plain gated experts that quantization_config does not leave float."
            )
        self._check_zero_points(unexpected)
        for name, tensor in model.state_dict().items():
            self._check_tensor(name, tensor)
        if not self._layers:
            raise ValueError(
                f"{_OP}: quantization_config selects no linear layer; expected at least one."
            )
        for name, layer in self._layers.items():
            self._settle(name, layer)
        HfQuantizer.remove_quantization_config(self, model)
        model.config.quantization_config = describe(model)
        keep_wrapper_in_pickles(model)

    def _check_zero_points(self, unexpected: Collection[str]) -> None:
        """Some writers store zero points for a symmetric scheme too, and those must be 0."""
        roles = {"weight_zero_point"}
        if all(getattr(layer, "_symmetric", True) for layer in self._layers.values()):
            roles.add("input_zero_point")
        unused = [
            header
            for key, header in self._headers.items()
            if key.rpartition(".")[2] in roles
            or (key.endswith(".input_zero_point") and key in unexpected)
        ]
        for key, tensor in read_tensors(unused).items():
            if tensor.float().any():
                raise ValueError(
                    f"{_OP}: {key} is not 0; expected 0, since quantization_config gives that "
                    "layer no such zero point."
                )

    def _check_tensor(self, name: str, tensor: Tensor) -> None:
        shape, is_float = self._expected[name]
        owner, _, role = name.rpartition(".")
        layer = self._layers.get(owner)
        role = "" if layer is None else role

        if role == "input_zero_point":
            if tensor.dtype != torch.int8:
                raise ValueError(f"{_OP}: {name} is not stored as int8; expected int8.")
        elif is_float and not tensor.is_floating_point():
            raise ValueError(f"{_OP}: {name} has dtype {tensor.dtype}; expected a float dtype.")
        if layer is None:
            for key in self._stored(name):
                if self._headers[key].dtype.startswith("F8"):
                    raise ValueError(
                        f"{_OP}: {key} is stored as float8; expected a wider float, since "
                        "quantization_config does not quantise it."
                    )

        # One number may stand for a whole stored matrix.
        matrices = None
        if layer and role.endswith(("_scale", "_zero_point")) and layer.scheme != "float8_block":
            matrices = math.prod(shape[:-2]) * layer._weights.get(role.removesuffix("_scale"), 1)
        if tuple(tensor.shape) != shape and tensor.numel() != matrices:
            raise ValueError(
                f"{_OP}: {name} has shape {tuple(tensor.shape)}; expected {shape}"
                f"{' or one element' if role == 'weight_scale' and matrices else ''}."
            )

    def _settle(self, name: str, layer: Quantized) -> None:
        """Bring the stored forms of the scales to the one that the layer holds."""
        for role, parts in layer._weights.items():
            weight, scale = getattr(layer, role), getattr(layer, f"{role}_scale").float()
            if weight.is_meta:
                raise ValueError(
                    f"{_OP}: device_map offloads {name}; expected every 8-bit layer to stay in "
                    "memory."
                )
            if scale.shape != self._expected[f"{name}.{role}_scale"][0]:
                scale = scale.reshape(*weight.shape[:-2], parts, 1)
                scale = scale.repeat_interleave(weight.shape[-2] // parts, -2)
            setattr(layer, f"{role}_scale", scale.contiguous())
            # transformers widens the floats of layers that a model asks it to keep in float32.
            setattr(layer, role, weight.to(DTYPES[layer.scheme]))
            if name in self._static_experts:
                keys = self._stored(f"{name}.{role}")
                scales = _stored_layers.read_input_scales(self._headers, keys, len(weight))
                setattr(layer, f"{role}_input_scale", scales.to(weight.device))
        if isinstance(layer, QuantizedLinear):
            if layer.input_scale is not None:
                layer.input_scale = layer.input_scale.float().reshape(1)
            if layer.input_zero_point is not None:
                layer.input_zero_point = layer.input_zero_point.reshape(1)
        check_scales(_OP, f"{name}.", layer)
