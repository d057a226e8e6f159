"""What earlier releases stored still opens, whole, and goes on to the same numbers.

The files in stored/ are never written again. When a format changes, add an entry under a new name,
and run this file with that name as its argument.
"""

import dataclasses
import importlib
import pathlib
import pkgutil
import sys
from collections.abc import Callable

import numpy as np
import pytest
import torch

import rabbet
import tiny_models

FOLDER = pathlib.Path(__file__).with_name("stored")


def values(*shape, dtype=torch.float32):
    return torch.arange(np.prod(shape)).mul(0.7).sin().view(shape).to(dtype)


@dataclasses.dataclass
class Optimizer:
    name: str
    options: dict
    dtype: torch.dtype = torch.float32

    def start(self, first):
        params = [x.clone().requires_grad_() for x in first]
        for param in params:
            param.grad = values(*param.shape, dtype=self.dtype).flip(0)
        with_adamw = [{"params": params[:1]}, {"params": params[1:], "use_muon": False}]
        groups = with_adamw if self.name == "Muon" else params
        return params, getattr(rabbet.optim, self.name)(groups, lr=0.1, **self.options)

    def store(self, _path):
        params, optimizer = self.start([values(*s, dtype=self.dtype) for s in [(3, 5), (7,)]])
        optimizer.step()
        optimizer.step()
        return [param.detach() for param in params], optimizer.state_dict()

    def resume(self, stored, _path):
        params, optimizer = self.start(stored[0])
        optimizer.load_state_dict(stored[1])
        torch.testing.assert_close(optimizer.state_dict()["state"], stored[1]["state"])
        optimizer.step()
        return [param.detach() for param in params]


class WholeOptimizer(Optimizer):
    def store(self, _path):
        params, optimizer = self.start([values(*s, dtype=self.dtype) for s in [(3, 5), (7,)]])
        optimizer.step()
        return params, optimizer

    def resume(self, stored, _path):
        params, optimizer = stored
        assert type(optimizer) is getattr(rabbet.optim, self.name)
        for param in params:
            param.grad = values(*param.shape, dtype=self.dtype)
        optimizer.step()
        return [param.detach() for param in params], optimizer.state_dict()["state"]


@dataclasses.dataclass
class Index:
    metric: str
    keep: str | None

    def store(self, path):
        vectors = values(40, 11) ** 3
        index = rabbet.bits.Index(vectors, metric=self.metric, keep=self.keep)
        index.add(vectors, torch.arange(40) * 3, tags=torch.arange(40) % 2)
        index.remove([0, 117])
        index.save(path)

    def resume(self, _stored, path):
        index = rabbet.bits.Index.load(path)
        added = index.add(values(2, 11))
        return added, index.search(values(3, 11) ** 3, 25, tags=[0, 1, 0])


@dataclasses.dataclass
class Module:
    make: Callable
    x: torch.Tensor

    def store(self, _path):
        module = self.make().eval()
        return module.state_dict(), module

    @torch.no_grad()
    def resume(self, stored, _path):
        state, unpickled = stored
        module = self.make().eval()
        for tensor in module.state_dict().values():
            tensor.zero_()
        module.load_state_dict(state)
        return module(self.x), unpickled(self.x)


class Sparse:
    def store(self, _path):
        rows, cols = np.array([2, 0, 2, 1]), np.array([1, 0, 1, 2])
        plan = rabbet.sparse.plan(rows, cols, (3, 3))
        tensors = map(torch.from_numpy, (rows, cols))
        matrix = rabbet.sparse.from_triplets(*tensors, values(4, 2, 3), (3, 3))
        return plan, plan.assemble(np.arange(4.0)), matrix

    def resume(self, stored, _path):
        plan, *matrices = stored
        return [torch.as_tensor(m.T.to_dense()) for m in [plan.assemble(np.ones(4)), *matrices]]


class CountedPlan:
    """Format 2 of a plan, which has no place for the triplets that were skipped."""

    def store(self, _path):
        index = torch.tensor([2, 0, -1, 2, 1])
        return rabbet.sparse.plan(index, index.flip(0), (3, 3), count=4)

    def resume(self, stored, _path):
        return stored.assemble(values(5, 2, 2)).to_dense()


class Solved:
    def store(self, _path):
        plan = rabbet.sparse.plan_elements(torch.tensor([[0, 1], [1, 2]]), 3)
        stiffness = torch.tensor([[2.0, -1], [-1, 2]], dtype=torch.float64).expand(2, 2, 2)
        return plan, rabbet.sparse.cg(plan.assemble(stiffness), values(3, dtype=torch.float64))

    def resume(self, stored, _path):
        plan, result = stored
        return plan.assemble(values(2, 2, 2)).to_dense(), result._asdict()


class PatchedLayers:
    """Only rabbet's parts are run: transformers does not promise that its own pickles work."""

    def store(self, _path):
        models = tiny_models.deepseek().model, tiny_models.glm()
        for model in models:
            rabbet.hf.patch_mhc(model)
        layers = [model.layers[0] for model in models]
        for layer in layers:
            # Later versions of transformers may rename the classes of its own parts.
            del layer.self_attn, layer.mlp, layer.input_layernorm, layer.post_attention_layernorm
            del layer.attn_hc.input_norm, layer.ffn_hc.input_norm
        return layers

    @torch.no_grad()
    def resume(self, stored, _path):
        assert {type(layer).__module__ for layer in stored} == {"rabbet.hf._mhc_layers"}
        gates = [layer.attn_hc(values(1, 3, 4, 32)) for layer in stored]
        return gates, [rabbet.hf.unpatch_mhc(layer) for layer in stored]


class QuantizedModel:
    def store(self, _path):
        model = tiny_models.make("llama", num_hidden_layers=1)
        rabbet.hf.quantize_model(model)
        return model

    @torch.no_grad()
    def resume(self, stored, _path):
        layers = map(stored.get_submodule, tiny_models.int8_names(stored))
        return [layer(values(2, layer.in_features)) for layer in layers]


class FusedModel:
    def store(self, _path):
        model = rabbet.hf.quantize_model(tiny_models.make("qwen2", num_hidden_layers=1))
        rabbet.hf.fuse_model(model)
        return model

    def resume(self, stored, path):
        """Whether its products are still joined; then as QuantizedModel."""
        block = stored.model.layers[0]
        layers = [block.self_attn.q_proj, block.self_attn.k_proj, block.self_attn.v_proj]
        is_joined = block._joined["qkv"].stands_for(layers)
        return is_joined, rabbet.hf.unfuse_model(stored), QuantizedModel().resume(stored, path)


class Functions:
    """A pickle names a function by its module, as when a user's layer holds one."""

    def store(self, _path):
        families = ["bits", "distributed", "foreach", "hf", "mhc", "nn", "quant", "sparse"]
        modules = [rabbet, *(getattr(rabbet, name) for name in families)]
        named = {(m.__name__, name): getattr(m, name) for m in modules for name in m.__all__}
        return {key: value for key, value in named.items() if callable(value)}

    def resume(self, stored, _path):
        modules = {module: importlib.import_module(module) for module, _ in stored}
        return [value is getattr(modules[module], name) for (module, name), value in stored.items()]


class PrivateNames:
    """The private classes and functions that pickles of whole models name."""

    def names(self):
        families = ["Llama", "Mistral", "Qwen2", "Qwen3", "Qwen3Moe"]
        return [
            *(f"rabbet.hf._fused_layers:{family}DecoderLayer" for family in families),
            "rabbet.hf._experts:Experts",
            "rabbet.hf._joined:Joined",
            "rabbet.hf._mhc_init:InitWeights",
            "rabbet.nn._adapters:refuse",
        ]

    def store(self, _path):
        return [pkgutil.resolve_name(name) for name in self.names()]

    def resume(self, stored, _path):
        pairs = zip(stored, self.names(), strict=True)
        return [value.__name__ == name.partition(":")[2] for value, name in pairs]


class Folder:
    def store(self, path):
        model = tiny_models.make("llama")
        rabbet.hf.quantize_model(model)
        rabbet.hf.save_w8a8(model, path)

    def resume(self, _stored, path):
        state = rabbet.hf.load_w8a8(path).state_dict()
        return {name: (x.double() * values(*x.shape).double()).sum() for name, x in state.items()}


@dataclasses.dataclass
class MixtureFolder(Folder):
    scheme: str

    def store(self, path):
        model = tiny_models.mixture("mixtral", num_hidden_layers=1, num_local_experts=2)
        rabbet.hf.quantize_model(model, scheme=self.scheme, head=True)
        rabbet.hf.save_w8a8(model, path)


def frozen_network():
    layers = rabbet.nn.BinaryLinear(12, 9), torch.nn.BatchNorm1d(9), rabbet.nn.BinaryLinear(9, 3)
    return rabbet.nn.freeze_binary(torch.nn.Sequential(*layers))


ENTRIES = {
    "adamw": Optimizer("AdamW", {"amsgrad": True}),
    "adamw_master": Optimizer("AdamW", {"precision": "master", "ema_decay": 0.9}, torch.bfloat16),
    "adam_stochastic": Optimizer("Adam", {"precision": "stochastic"}, torch.bfloat16),
    "sgd": Optimizer("SGD", {"momentum": 0.9, "max_grad_norm": 1.0}),
    "int8_linear": Module(
        lambda: rabbet.nn.Int8Linear.from_float(torch.nn.Linear(12, 5)), values(4, 12)
    ),
    "hyper_connection": Module(lambda: rabbet.nn.HyperConnection(4), values(3, 4, 4)),
    "hyper_head": Module(lambda: rabbet.nn.HyperHead(4), values(3, 4, 4)),
    "binary_linear": Module(lambda: rabbet.nn.BinaryLinear(12, 5, bias=True), values(4, 12)),
    "frozen_binary": Module(frozen_network, values(4, 12)),
    "sparse": Sparse(),
    "w8a8": Folder(),
    "plan_2": CountedPlan(),
    "whole_adamw": WholeOptimizer(
        "AdamW", {"precision": "master", "ema_decay": 0.9, "max_grad_norm": 1.0}, torch.bfloat16
    ),
    "whole_adam": WholeOptimizer("Adam", {"precision": "stochastic", "seed": 3}, torch.bfloat16),
    "whole_sgd": WholeOptimizer("SGD", {"momentum": 0.9, "nesterov": True}),
    "solved": Solved(),
    "patched_layers": PatchedLayers(),
    "quantized_model": QuantizedModel(),
    "functions": Functions(),
    "private_names": PrivateNames(),
    "index": Index("cosine", None),
    "index_kept": Index("l2", "bfloat16"),
    "float8_linear": Module(
        lambda: rabbet.nn.Float8Linear.from_float(torch.nn.Linear(130, 5), block=True),
        values(4, 130),
    ),
    "float8_mixture": MixtureFolder("float8"),
    "adagrad": Optimizer("Adagrad", {"lr_decay": 0.5, "initial_accumulator_value": 0.25}),
    # The gradient has rank two, and more rounds would magnify a processor's own rounding.
    "muon": Optimizer("Muon", {"ns_steps": 2, "ema_decay": 0.9}),
    "whole_muon": WholeOptimizer("Muon", {"ns_steps": 2, "max_grad_norm": 1.0}),
    "whole_adagrad": WholeOptimizer("Adagrad", {"precision": "master"}, torch.bfloat16),
    "fused_model": FusedModel(),
    "fp8_mixture": MixtureFolder("float8_block"),
}


def load(name):
    return torch.load(FOLDER / f"{name}.pt", weights_only=False)


@pytest.mark.parametrize("name", ENTRIES)
def test_it_opens(name):
    if name == "sparse" and np.__version__ == "1.26.0":
        pytest.skip("arrays that NumPy 2 pickled need NumPy 1.26.1")
    stored, expected = load(name)
    torch.testing.assert_close(ENTRIES[name].resume(stored, FOLDER / name), expected)


def store(name):
    file = FOLDER / f"{name}.pt"
    assert not file.exists(), f"{file} stands for what users have stored"
    torch.manual_seed(0)
    torch.save([ENTRIES[name].store(FOLDER / name)], file)
    # From the file, since resuming may change what it is given.
    expected = ENTRIES[name].resume(load(name)[0], FOLDER / name)
    torch.save([load(name)[0], expected], file)


if __name__ == "__main__":
    for argument in sys.argv[1:]:
        store(argument)
