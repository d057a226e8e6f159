"""The plug-in through which `from_pretrained` reads int8 tensors straight into Int8Linear layers.

transformers finds the files, places the tensors and ties weights. It makes up what is missing, and
leaves shapes and dtypes to the plug-in, so `finish` checks all three.
"""

import operator
from collections.abc import Collection
from typing import Any

import safetensors
import torch
from torch import Tensor
from transformers.quantizers.auto import register_quantization_config, register_quantizer
from transformers.quantizers.base import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from rabbet.hf._layers import FloatLinear, is_plain_linear, weight_by_output
from rabbet.hf._scheme import Activations, describe, read_scheme
from rabbet.nn import Int8Linear

_OP = "rabbet.hf.load_w8a8"

# A name of our own leaves transformers' handling of "compressed-tensors" as it is for other
# callers. It is never saved.
_METHOD = "rabbet-w8a8"


def request(quantization_config: Any) -> dict[str, Any]:
    """What to put in a config, in place of its `quantization_config`, to select the plug-in."""
    read_scheme(quantization_config)
    return {"quant_method": _METHOD, "stored": quantization_config}


@register_quantization_config(_METHOD)
class _Request(QuantizationConfigMixin):
    def __init__(self, quant_method: Any, stored: dict[str, Any]) -> None:
        self.quant_method = quant_method
        self.stored = stored


@register_quantizer(_METHOD)
class Loader(HfQuantizer):
    quantization_config: _Request

    @property
    def is_trainable(self) -> bool:
        return False

    def is_serializable(self) -> bool:
        return False

    def param_needs_quantization(self, model: Any, param_name: str, **kwargs: Any) -> bool:
        # For stored int8 this only waives transformers' own check of the shape, which would refuse
        # a scale of one element.
        return True

    def param_element_size(self, model: Any, param_name: str, param: Tensor) -> float:
        layer, _, role = param_name.rpartition(".")
        return 1 if role == "weight" and layer in self._layers else param.element_size()

    def _process_model_before_weight_loading(self, model: Any, **kwargs: Any) -> None:
        for file in kwargs["checkpoint_files"]:
            _check_file(file)
        scheme = read_scheme(self.quantization_config.stored)
        tied = {*model.all_tied_weights_keys, *model.all_tied_weights_keys.values()}
        self._layers: dict[str, Int8Linear] = {}
        for name, module in list(model.named_modules()):
            if is_plain_linear(module) and f"{name}.weight" not in tied:
                activations = scheme.activations(name, module)
                if activations is not None:
                    self._layers[name] = _empty_layer(module, activations)
                    model.set_submodule(name, self._layers[name])
        # To split a stored tensor between layers, transformers asks for their weights as
        # parameters. Ours are buffers.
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
                f"{_OP}: the weights lack {_some(missing)}; expected every tensor that "
                "config.json calls for."
            )
        scales = [name for name in unexpected if name.endswith("_scale")]
        if experts := [name for name in scales if ".experts." in name]:
            raise ValueError(
                f"{_OP}: the weights have {_some(experts)}; expected float experts, since "
                "transformers holds a layer's experts in one tensor and not as linear layers."
            )
        if stray := [name for name in scales if name.endswith(".weight_scale")]:
            raise ValueError(
                f"{_OP}: the weights have {_some(stray)}; expected scales only for untied linear "
                "layers that are in quantization_config's targets and not in its ignore."
            )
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


def _check_file(file: str) -> None:
    try:
        with safetensors.safe_open(file, framework="pt"):
            pass
    except safetensors.SafetensorError as error:
        raise ValueError(
            f"{_OP}: {file} is cut off or damaged ({error}); expected a whole safetensors file."
        ) from error


def _empty_layer(linear: FloatLinear, activations: Activations) -> Int8Linear:
    out_features, in_features = weight_by_output(linear).shape
    with torch.device("meta"):
        layer = Int8Linear(in_features, out_features, linear.bias is not None)
        layer._symmetric = activations.symmetric
        # Stored integers keep their dtype whatever stands in for them. A stand-in that is float,
        # and takes no memory, keeps stored floats from being truncated, and lets transformers get
        # past a missing weight, so that `finish` can name both mistakes.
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
        if not 0 < layer.input_scale.item() < float("inf"):
            raise ValueError(
                f"{_OP}: {name}.input_scale is {layer.input_scale.item()}; expected a finite "
                "number above 0."
            )
    if layer.input_zero_point is not None:
        layer.input_zero_point = layer.input_zero_point.reshape(1)
    layer._sum_weights()


def _some(names: Collection[str]) -> str:
    shown = sorted(names)[:4]
    rest = len(names) - len(shown)
    return ", ".join(shown) + (f" and {rest} more" if rest else "")
