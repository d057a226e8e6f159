"""What the optimizers share: the extras, the step, and making, loading and checking state.

A subclass names its rule in C++, and adds its arguments and their checks.
"""

import contextlib
import dataclasses
import numbers
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any, ClassVar, Literal

import torch
from torch import Tensor

from rabbet import _C, foreach
from rabbet._core import arrays as _arrays
from rabbet._core.warn import warn
from rabbet._torch.fsdp import sharded_by_fsdp1
from rabbet.optim import _averages, _options, _saved, _wrappers
from rabbet.optim._saved import State
from rabbet.optim._wrappers import Shared, local

if TYPE_CHECKING:
    from rabbet.foreach._shards import Shards

Precision = Literal["native", "master", "stochastic"]
Number = float | Tensor
Group = dict[str, Any]
ShardRow = tuple[Tensor, Tensor, State, int, int]
"""What `Shards.of_parameter` returns."""

_EXTRAS = ("max_grad_norm", "ema_decay", "precision", "seed")
_16_BIT = (torch.float16, torch.bfloat16)


@dataclasses.dataclass(frozen=True)
class Keys:
    """What a saved group and its parameters' state must have, to be stepped by one rule."""

    required: tuple[str, ...]
    """The options without which it is some other optimizer's group."""
    optional: Group
    """Defaults for the options that older state dicts lack, or that only torch looks up."""
    together: tuple[str, ...] = ()
    """The keys of which a parameter's state must have all, or none."""


def params_of(groups: list[Group]) -> list[Tensor]:
    return [param for group in groups for param in group["params"]]


def numbered(groups: list[Group]) -> Iterator[tuple[int, Group]]:
    """Each group, after the index that its first parameter has in errors and in a state dict."""
    first = 0
    for group in groups:
        yield first, group
        first += len(group["params"])


def _total_norm(tensors: list[Tensor], groups: list[Group]) -> Tensor:
    """With no tensors, a zero on the device of the groups' first parameter."""
    if tensors:
        total: Tensor = foreach.total_norm(tensors)
        return total
    devices = (param.device for param in params_of(groups))
    return torch.zeros((), dtype=torch.float32, device=next(devices, "cpu"))


def _norms(emas: dict[Tensor, Tensor]) -> Tensor:
    norms: Tensor = foreach.norm([local(ema) for ema in emas.values()])
    return norms


def new_counter(value: float, param: Tensor) -> Tensor:
    return torch.full((), value, dtype=torch.float32, device=param.device)


class Optimizer(torch.optim.Optimizer):
    _OP: ClassVar[str]
    """The public name, for errors."""
    _RULE: ClassVar[str | Callable[[Any, Group], str]]
    """The `kName` of the rule's struct in C++, or a method that gives it for a group."""
    _MOMENTS: ClassVar[tuple[str, ...]]
    """The keys of the rule's state that have the parameter's shape."""
    _KEYS: ClassVar[Keys]
    _GROUP_OPTIONS: ClassVar[tuple[str, ...]] = ()
    """The options that a group may have although the optimizer does not."""

    # GradScaler then leaves unscaling and skipping to step().
    _step_supports_amp_scaling = True

    max_grad_norm = Shared[float | None](None)
    ema_decay = Shared[float | None](None)
    precision = Shared[Precision]("native")
    seed = Shared(0)
    grad_norm = Shared[Tensor | None](None)
    """With `max_grad_norm`: the last step's norm, after unscaling and before clipping."""
    grad_scale = Shared[Tensor | None]()
    """Set by GradScaler for the length of a step, as is `found_inf`."""
    found_inf = Shared[Tensor | None]()
    _holds_ema_weights = Shared(False)

    _zero: Callable[[], Any] | None = None
    """A weak reference to the ZeroRedundancyOptimizer of which this is one rank's part."""
    _reviewed_for: tuple[object, ...] = ()
    """The settings with which `_pitfalls` was last asked."""
    _untrained_ema_norms: Tensor | None = None
    """The averages' norms, if the only step so far had an lr of 0."""

    def __init__(
        self,
        params: Iterable[Any],
        options: Group,
        max_grad_norm: float | None,
        ema_decay: float | None,
        precision: Precision,
        seed: int,
    ) -> None:
        if max_grad_norm is not None:
            self._check_number("max_grad_norm", max_grad_norm)
        if ema_decay is not None:
            self._check_number("ema_decay", ema_decay)
            if ema_decay > 1:
                raise ValueError(f"{self._OP}: ema_decay is {ema_decay}; expected 0 to 1.")
        if precision not in ("native", "master", "stochastic"):
            raise ValueError(
                f"{self._OP}: precision is {precision!r}; "
                "expected 'native', 'master' or 'stochastic'."
            )
        if not isinstance(seed, numbers.Integral):
            raise TypeError(f"{self._OP}: seed is {seed!r}; expected an integer.")
        self.max_grad_norm, self.ema_decay = max_grad_norm, ema_decay
        self.precision, self.seed = precision, int(seed)
        defaults = options | {k: v for k, v in self._KEYS.optional.items() if k not in options}
        self._check_group(defaults)
        super().__init__(params, _options.plain_group(defaults, defaults))
        if (zero := _wrappers.enclosing_zero()) is not None:
            self._zero = weakref.ref(zero)

    def _check_number(self, name: str, value: Any, *, signed: bool = False) -> None:
        if isinstance(value, Tensor):
            if value.numel() != 1:
                raise ValueError(
                    f"{self._OP}: {name} has shape {tuple(value.shape)}; expected one element."
                )
        elif not hasattr(value, "__float__"):
            raise TypeError(f"{self._OP}: {name} is {value!r}; expected a number.")
        if not (signed or value >= 0):
            raise ValueError(f"{self._OP}: {name} is {value}; expected 0 or more.")

    def _check_group(self, group: Group) -> None:
        if group.get("differentiable"):
            raise ValueError(f"{self._OP}: differentiable is True; expected False.")
        for name in ("lr", "weight_decay"):
            self._check_number(name, group[name])

    def _check_params(self, group: Group, first: int) -> None:
        """Refuses the parameters that the group's rule cannot step. `first` is as in `numbered`."""

    def add_param_group(self, param_group: Group) -> None:
        if isinstance(param_group, dict):
            for name in _EXTRAS:
                # Other code may keep its own notes in a group, so an equal value passes.
                if name in param_group and param_group[name] != getattr(self, name):
                    raise ValueError(
                        f"{self._OP}: {name} is set for a group; expected it as an argument of "
                        "the optimizer, for all groups."
                    )
            self._check_group(self.defaults | param_group)
        super().add_param_group(param_group)
        self.param_groups[-1] |= _options.plain_group(self.param_groups[-1], self._option_names())

    def _option_names(self) -> set[str]:
        return {*self.defaults, *self._GROUP_OPTIONS}

    def _keys_of(self, _group: Group) -> Keys:
        return self._KEYS

    def _dtype_of(self, name: str, param: Tensor) -> torch.dtype:
        wide = name == "ema" or self.precision == "master"
        return torch.float32 if wide and param.dtype in _16_BIT else param.dtype

    def _copies_of(self, param: Tensor) -> list[str]:
        """The keys of the state that starts as a copy of the parameter."""
        has_master = self.precision == "master" and param.dtype in _16_BIT
        return ["ema"] * (self.ema_decay is not None) + ["master"] * has_master

    def _complete_state(self, param: Tensor, own: State, keys: list[str]) -> None:
        """Adds to one parameter's state those of `keys` that it lacks."""
        if "step" in keys and own.get("step") is None:
            own["step"] = new_counter(0, param)
        for name in self._MOMENTS:
            if name in keys and own.get(name) is None:
                own[name] = torch.zeros_like(param, dtype=self._dtype_of(name, param))
        for name in self._copies_of(param):
            if own.get(name) is None:
                own[name] = _saved.copy_like(param, param, self._dtype_of(name, param))

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update every parameter that has a gradient, and return what `closure` returns."""
        if self._holds_ema_weights:
            raise RuntimeError(
                f"{self._OP}: step() is called inside ema_weights(), and would be undone on "
                "leaving it; expected it outside."
            )
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        self._update()
        return loss

    @torch.compiler.disable
    def _update(self) -> None:
        settings = len(self.param_groups), self.max_grad_norm is None, self.precision
        if settings != self._reviewed_for:
            for pitfall in self._pitfalls(params_of(self.param_groups)):
                warn(f"{self._OP}: {pitfall}")
            self._reviewed_for = settings

        is_first = not self.state
        earlier_states: list[tuple[Tensor, State | None]] = []
        try:
            with torch.set_grad_enabled(False):  # It takes half the time of no_grad().
                self._run_step(earlier_states)
        except Exception:
            # A step that fails has written nothing, and gives back the state that it has made.
            for param, earlier in reversed(earlier_states):
                if earlier is None:
                    del self.state[param]
                else:
                    self.state[param] = earlier
            raise
        self._untrained_ema_norms = None
        started_averages = is_first and self.ema_decay is not None and bool(self.state)
        if started_averages and not any(group["lr"] for group in self.param_groups):
            self._untrained_ema_norms = _norms(self._emas())

    def _pitfalls(self, params: list[Tensor]) -> Iterator[str]:
        """Warnings of the ways in which stepping these parameters would go wrong unnoticed."""
        if self.max_grad_norm is not None and sharded_by_fsdp1(params):
            yield (
                "FullyShardedDataParallel does not say which ranks share a parameter, so "
                "max_grad_norm clips by the norm of this rank's shards alone, and steps are too "
                "long. Leave it out and call the model's clip_grad_norm_(), or use fully_shard."
            )

    def _run_step(self, earlier_states: list[tuple[Tensor, State | None]]) -> None:
        """C++ reads the parameters, and stops at each DTensor and each that lacks some state."""
        dtensor = _arrays.dtensor_type()
        step = _C.OptimizerStep(self._OP, self._RULE, self, dtensor)
        shards: Shards | None = None
        spread: dict[Tensor, ShardRow] = {}
        for index, param, grad, state, missing in iter(step.read, None):
            is_spread = dtensor and (isinstance(param, dtensor) or isinstance(grad, dtensor))
            if missing or not is_spread:
                state = self._state_for_step(param, [*state, *missing], earlier_states)
            if is_spread:
                shards = shards or self._new_shards()
                spread[param] = row = shards.of_parameter(index, param, grad, state)
                step.add(*row)
            else:
                step.add(param, grad, state, 0, 0)

        grad_scale, found_inf = getattr(self, "grad_scale", None), getattr(self, "found_inf", None)
        norm = None if self.max_grad_norm is None else self._measure(step, shards, grad_scale)
        self._write(step, (norm, grad_scale, found_inf), spread)
        self.grad_norm = norm
        if spread:
            # C++ has seen only their shards, and autograd watches the DTensors.
            torch.autograd.graph.increment_version(list(spread))

    def _write(
        self, step: Any, scalars: tuple[Tensor | None, ...], spread: dict[Tensor, ShardRow]
    ) -> None:
        """Takes the step that has been checked. `spread` has the shards of the DTensors."""
        step.run(*scalars)

    def _state_for_step(
        self, param: Tensor, keys: list[str], earlier_states: list[tuple[Tensor, State | None]]
    ) -> State:
        """The parameter's state under `keys`, made if need be; what it was before is then noted."""
        earlier: State | None = self.state.get(param)
        own: State = {} if earlier is None else earlier
        needed = [key for key in keys if key != "master" or param.dtype in _16_BIT]
        # ZeroRedundancyOptimizer loads state by itself, and leaves each 0-d tensor on the CPU.
        strays = [
            key
            for key in needed
            if isinstance(value := own.get(key), Tensor)
            and value.ndim == 0
            and value.device != param.device
        ]
        if strays or any(own.get(key) is None for key in needed):
            if _C.is_capturing(local(param)):
                raise RuntimeError(
                    f"{self._OP}: a parameter has no state yet, and each replay of this graph "
                    "would reset it; take one plain step before capturing."
                )
            earlier_states.append((param, None if earlier is None else dict(earlier)))
            self.state[param] = own
            for key in strays:
                own[key] = own[key].to(param.device)
            self._complete_state(param, own, needed)
        return {key: own[key] for key in needed}

    def _new_shards(self) -> "Shards":
        from rabbet.foreach import _shards

        clips, draws = self.max_grad_norm is not None, self.precision == "stochastic"
        return _shards.Shards(self._OP, norms=clips, positions=draws)

    def _measure(self, step: Any, shards: "Shards | None", grad_scale: Tensor | None) -> Tensor:
        """The norm of all the gradients, across devices and ranks."""
        if (zero := self._zero and self._zero()) is not None:
            # This optimizer has only some of the parameters, but every rank has all the gradients.
            grads = [param.grad for param in params_of(zero.param_groups)]
            return _total_norm([grad for grad in grads if grad is not None], zero.param_groups)
        norms: list[Tensor]
        norms, spreads = step.measure(grad_scale)
        if shards is not None:
            return shards.combine_norms(norms, spreads)
        return norms[0] if len(norms) == 1 else _total_norm(norms, self.param_groups)

    def _emas(self) -> dict[Tensor, Tensor]:
        return {param: own["ema"] for param, own in self.state.items() if "ema" in own}

    @contextlib.contextmanager
    def ema_weights(self) -> Iterator[None]:
        """Put the averages in the parameters, and on leaving put back what was there.

        This keeps a copy of the parameters meanwhile. One that has not been stepped stays as it is.
        Under FSDP or ZeroRedundancyOptimizer, every rank must enter it.
        """
        if self.ema_decay is None:
            raise RuntimeError(
                f"{self._OP}: ema_decay is None, so there are no averages; expected a number."
            )
        was_inside = self._holds_ema_weights
        with _averages.lent(self._OP, self._emas(), self._zero and self._zero()):
            self._holds_ema_weights = True
            try:
                yield
            finally:
                self._holds_ema_weights = was_inside

    def _warn_if_saved_with_averages(self) -> None:
        if self._holds_ema_weights:
            warn(
                f"{self._OP}: the optimizer is saved inside ema_weights(), where the model holds "
                "the averages. A run that resumes from a model saved here loses the trained "
                "weights; save both outside ema_weights()."
            )

    def __getstate__(self) -> dict[str, Any]:
        self._warn_if_saved_with_averages()
        extras = {name: getattr(self, name) for name in _EXTRAS}
        return super().__getstate__() | extras | _saved.FORMAT

    def state_dict(self) -> dict[str, Any]:
        """As in torch, with options that `torch.load(weights_only=True)` accepts."""
        self._warn_if_saved_with_averages()

        def finish(_optimizer: object, saved: dict[str, Any]) -> dict[str, Any]:
            self._tidy_for_saving(saved)
            return _saved.with_format(saved)

        with self.register_state_dict_post_hook(finish, prepend=True):
            return super().state_dict()

    def _tidy_for_saving(self, saved: dict[str, Any]) -> None:
        """Edits a new state dict, before the user's own hooks see it."""
        # A scheduler may have put NumPy's numbers into the groups since they were added.
        groups, names = saved["param_groups"], self._option_names()
        saved["param_groups"] = [_options.group_to_save(group, names) for group in groups]

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """As in torch, but the state is copied, and keeps the dtypes that `precision` gives it.

        A state dict that does not fit is a `ValueError`, and changes nothing.
        """
        if "_shared" not in vars(self):
            # This is Lightning's wrapper, and torch would load into it instead of the optimizer.
            self.optimizer.load_state_dict(state_dict)  # type: ignore[attr-defined]
            return
        _saved.check_format(self._OP, getattr(state_dict, "_metadata", {}))
        with self.register_load_state_dict_pre_hook(_saved.hide_state):
            super().load_state_dict(state_dict)
        # torch.distributed.checkpoint makes the state by a step at lr 0, and loads into that. With
        # allow_partial_load, averages that the checkpoint lacks would stay as the weights from
        # before loading. Without them, they start from the loaded weights at the next step.
        untrained, self._untrained_ema_norms = self._untrained_ema_norms, None
        if untrained is not None and (emas := self._emas()) and _norms(emas).equal(untrained):
            for param in emas:
                del self.state[param]["ema"]

    def __setstate__(self, state: dict[str, Any]) -> None:
        # load_state_dict ends here too. Whatever can fail comes before anything is replaced.
        _saved.check_format(self._OP, state)
        for number, (first, group) in enumerate(numbered(state["param_groups"])):
            keys = self._keys_of(group)
            for name in keys.required:
                if name not in group:
                    raise ValueError(
                        f"{self._OP}: parameter group {number} has no {name}; "
                        "expected the state dict of an optimizer of this kind."
                    )
            for name, value in keys.optional.items():
                group.setdefault(name, value)
            self._check_group(group)
            self._check_params(group, first)
        fitted: defaultdict[Any, Any] = defaultdict(dict)
        members = ((group, param) for group in state["param_groups"] for param in group["params"])
        for index, (group, param) in enumerate(members):
            if param in state["state"] and param not in fitted:
                own = state["state"][param]
                if isinstance(own, _saved.Hidden):
                    own = self._fit(index, param, group, own.state)
                fitted[param] = own
        fitted |= {key: own for key, own in state["state"].items() if key not in fitted}
        rest = {key: value for key, value in state.items() if key not in (*_EXTRAS, *_saved.FORMAT)}
        super().__setstate__(rest | {"state": fitted})
        # Only a pickle has these, and it may lack any of them.
        for name in _EXTRAS:
            setattr(self, name, state.get(name, getattr(self, name)))

    def _fit(self, index: int, param: Tensor, group: Group, saved: State) -> State:
        kept = (*self._MOMENTS, *self._copies_of(param))
        dtypes = {name: self._dtype_of(name, param) for name in kept}
        return _saved.fit(self._OP, index, param, saved, dtypes, self._keys_of(group).together)
