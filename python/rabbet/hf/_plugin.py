"""The plug-in through which `from_pretrained` reads int8 tensors straight into Int8Linear layers.

transformers finds the files, places the tensors and ties weights. It makes up what is missing, and
leaves shapes and dtypes to the plug-in, so `finish` checks all three.
"""

import operator
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor
from transformers.quantizers.auto import register_quantization_config, register_quantizer
from transformers.quantizers.base import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from rabbet.hf._files import read_headers, stored_names
from rabbet.hf._layers import FloatLinear, is_plain_linear, weight_by_output
from rabbet.hf._save import keep_wrapper_in_pickles
from rabbet.hf._scheme import Activations, describe, read_scheme
from rabbet.nn import Int8Linear, _swap
from rabbet.nn._stored import check_scales
from rabbet.nn._swap import some

_OP = "rabbet.hf.load_w8a8"

# A name of our own leaves transformers' handling of "compressed-tensors" as it is for other
# callers. It is never saved.
_METHOD = "rabbet-w8a8"


def request(quantization_config: Any, key_mapping: dict[str, str] | None) -> dict[str, Any]:
    """What to put in a config, in place of its `quantization_config`, to select the plug-in."""
    read_scheme(quantization_config)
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
        # For weights that are stored as int8, True has one effect: transformers skips its check of
        # the shape, which would refuse a scale of one element.
        return True

    def param_element_size(self, model: Any, param_name: str, param: Tensor) -> float:
        layer, _, role = param_name.rpartition(".")
        return 1 if role == "weight" and layer in self._layers else param.element_size()

    def _process_model_before_weight_loading(self, model: Any, **kwargs: Any) -> None:
        self._headers = read_headers(_OP, kwargs["checkpoint_files"])
        scheme = read_scheme(self.quantization_config.stored)
        dtypes = {
            key.removesuffix(".weight"): header.dtype
            for key, header in self._headers.items()
            if key.endswith(".weight")
        }
        aliases = stored_names(
            model, dtypes.keys() | scheme.layer_names(), self.quantization_config.key_mapping
        )
        tied = {*model.all_tied_weights_keys, *model.all_tied_weights_keys.values()}
        self._layers: dict[str, Int8Linear] = {}
        for name, module in list(model.named_modules()):
            if is_plain_linear(module) and f"{name}.weight" not in tied:
                names = [name, *aliases[name]]
                is_float = all(dtypes.get(each) != "I8" for each in names)
                activations = scheme.activations(names, module, is_float)
                if activations is not None:
                    self._layers[name] = _empty_layer(module, activations)
                    _swap.hand_over(module, self._layers[name])
                    model.set_submodule(name, self._layers[name])
        # To split a stored tensor between layers, transformers asks for their weights with
        # get_parameter, which refuses buffers such as ours. `finish` removes this override.
        model.get_parameter = lambda name: operator.attrgetter(name)(model)
        self._expected = {
            name: (tuple(tensor.shape), tensor.is_floating_point())
            for name, tensor in model.state_dict().items()
        }

    def finish(self, model: Any, missing: Collection[str], unexpected: Collection[str]) -> None:
        """Check what was read, and leave a model like one from `quantize_model`."""
        del model.get_parameter
        if missing:
            raise ValueError(
                f"{_OP}: the weights lack {some(missing)}; expected every tensor that "
                "config.json calls for."
            )
        scales = [name for name in unexpected if name.endswith("_scale")]
        if experts := [name for name in scales if ".experts." in name]:
            raise ValueError(
                f"{_OP}: the weights have {some(experts)}; expected float experts, since "
                "transformers holds a layer's experts in one tensor and not as linear layers."
            )
        if stray := [name for name in scales if name.endswith(".weight_scale")]:
            raise ValueError(
                f"{_OP}: the weights have {some(stray)}; expected scales only for untied linear "
                "layers that are in quantization_config's targets and not in its ignore."
            )
        self._check_zero_points(unexpected)
        for name, tensor in model.state_dict().items():
            self._check_tensor(name, tensor)
        if not self._layers:
            raise ValueError(
                f"{_OP}: the targets and ignore of quantization_config select no linear layer; "
                "expected at least one."
            )
        for name, layer in self._layers.items():
            _settle(name, layer)
        HfQuantizer.remove_quantization_config(self, model)
        model.config.quantization_config = describe(model)
        keep_wrapper_in_pickles(model)

    def _check_zero_points(self, unexpected: Collection[str]) -> None:
        """Some writers store zero points for a symmetric scheme too, and those must be 0."""
        roles = {"weight_zero_point"}
        if all(layer._symmetric for layer in self._layers.values()):
            roles.add("input_zero_point")
        for key, header in self._headers.items():
            role = key.rpartition(".")[2]
            unused = role in roles or (role == "input_zero_point" and key in unexpected)
            if unused and header.read().any():
                raise ValueError(
                    f"{_OP}: {key} is not 0; expected 0, since quantization_config gives that "
                    "layer no such zero point."
                )

    def _check_tensor(self, name: str, tensor: Tensor) -> None:
        shape, is_float = self._expected[name]
        layer, _, role = name.rpartition(".")
        role = role if layer in self._layers else ""

        if role in ("weight", "input_zero_point"):
            if tensor.dtype != torch.int8:
                raise ValueError(f"{_OP}: {name} is not stored as int8; expected int8.")
        elif is_float and not tensor.is_floating_point():
            raise ValueError(f"{_OP}: {name} has dtype {tensor.dtype}; expected a float dtype.")

        scalar_allowed = role in ("weight_scale", "input_scale", "input_zero_point")
        if tuple(tensor.shape) != shape and not (scalar_allowed and tensor.numel() == 1):
            raise ValueError(
                f"{_OP}: {name} has shape {tuple(tensor.shape)}; expected {shape}"
                f"{' or one element' if role == 'weight_scale' else ''}."
            )


def _empty_layer(linear: FloatLinear, activations: Activations) -> Int8Linear:
    out_features, in_features = weight_by_output(linear).shape
    with torch.device("meta"):
        layer = Int8Linear(in_features, out_features, linear.bias is not None)
        layer._symmetric = activations.symmetric
        # transformers casts a stored float to the dtype of the tensor that it replaces, and leaves
        # integers as they are. So a float placeholder lets `finish` see a weight that was wrongly
        # stored as float. It also lets transformers initialise a missing one, which `finish` names.
        layer.weight = torch.empty(out_features, in_features)
        if activations.static:
            layer.input_scale = torch.empty(1, dtype=torch.float32)
            layer.input_zero_point = None if activations.symmetric else torch.empty(1)
    return layer


def _settle(name: str, layer: Int8Linear) -> None:
    """Bring the stored forms of the scales to the one that Int8Linear holds."""
    if layer.weight.is_meta:
        raise ValueError(
            f"{_OP}: device_map offloads {name}; expected every int8 layer to stay in memory."
        )
    scale = layer.weight_scale.float().reshape(-1, 1)
    layer.weight_scale = scale.expand(layer.out_features, 1).contiguous()
    if layer.input_scale is not None:
        layer.input_scale = layer.input_scale.float().reshape(1)
    if layer.input_zero_point is not None:
        layer.input_zero_point = layer.input_zero_point.reshape(1)
    check_scales(_OP, f"{name}.", layer.state_dict())
    layer._sum_weights()
