"""Lays the weights of layers that read the same input side by side, and holds no copy of them."""

from collections.abc import Sequence

import torch
from torch import Tensor

from rabbet.nn._linear import QuantizedLinear
from rabbet.nn._schemes import BLOCK

Layers = Sequence[QuantizedLinear]


class Joined:
    """Common tensors, of which the layers' own become slices. Pickles name this class.

    Whatever is written into a layer's tensors reaches the product. If one is replaced, as by a move
    to another device, `stands_for` tells.
    """

    def __init__(self, layers: Layers) -> None:
        self._slices: list[tuple[int, str, Tensor, Tensor, int]] = []
        """A layer's index, a role, its tensor, the common one, and the bytes between the two."""
        self.weight = self._join(layers, "weight").T
        self.scale = self._join(layers, "weight_scale").T
        self.bias = None if layers[0].bias is None else self._join(layers, "bias")

    @staticmethod
    def can_join(layers: Layers) -> bool:
        # A block of scales cannot straddle two layers.
        if any(each.scheme == "float8_block" and each.out_features % BLOCK for each in layers[:-1]):
            return False
        kinds = {(layer.weight.device, getattr(layer.bias, "dtype", None)) for layer in layers}
        return len(layers) > 1 and len(kinds) == 1

    def _join(self, layers: Layers, role: str) -> Tensor:
        parts = [getattr(layer, role) for layer in layers]
        whole = torch.cat([part.detach() for part in parts])
        for index, piece in enumerate(whole.split([len(part) for part in parts])):
            # Whoever holds the layer's tensor, such as an optimizer, keeps the right one.
            parts[index].data = piece
            offset = piece.data_ptr() - whole.data_ptr()
            self._slices.append((index, role, parts[index], whole, offset))
        return whole

    def stands_for(self, layers: Layers) -> bool:
        for index, role, part, whole, offset in self._slices:
            if layers[index]._buffers.get(role) is not part:
                return False
            if part.data_ptr() != whole.data_ptr() + offset:
                return False
        for layer in layers if self.bias is None else ():
            # A bias that was made a parameter has left the buffers.
            if layer._buffers.get("bias", True) is not None:
                return False
        return True

    def separate(self) -> None:
        """Give each tensor memory of its own again."""
        for _, _, part, _, _ in self._slices:
            part.data = part.detach().clone()
