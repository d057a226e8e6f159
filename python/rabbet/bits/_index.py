"""`Index`: nearest neighbours among float vectors, from one bit for each element."""

from __future__ import annotations

import contextlib
import itertools
import os
import sys
import threading
from collections.abc import Iterator, Sequence
from typing import Any, NoReturn

import numpy as np

from rabbet import _C
from rabbet._core import arrays
from rabbet._core.declaration import operator
from rabbet._core.dtypes import dtype_name
from rabbet._core.parameters import Array, DTypeLike
from rabbet.bits import _index_file
from rabbet.bits._arguments import (
    device_of,
    float_name,
    integer,
    integers,
    result_kind,
)
from rabbet.bits._fit import fit
from rabbet.bits._index_file import KEPT_AS, METRICS, Header
from rabbet.bits._maps import map_of, without_read_ahead
from rabbet.bits._rows import Rows, joined

__all__ = ["Index"]

_OP = "rabbet.bits.Index"
_MOST_CANDIDATES = 2048
_MOST_ROWS = 2**31 - 1


class Index:
    """Finds the nearest of many float vectors, from D / 8 + 20 bytes for each.

    A row is stored as the signs of its rotated difference from the mean, with two factors. A search
    estimates every row's score from those, so there is no graph or clustering to build or to tune.

    Any method may be called from several threads. The calls take turns, and on a GPU each waits
    for its work.

    Args:
        sample: Float [S, D], with D up to 16,384: some thousands of vectors like those to come. It
            only fits the mean and the rotation, and adds no rows. The index lives on its device.
        metric: "cosine", "dot", or "l2" for the squared distance.
        keep: A float dtype in which to store the vectors too, so that `search` can rank its
            candidates exactly. Under "cosine" they are stored at length 1.
        seed: For the rotation, and for choosing the rows of a large sample.
    """

    def __init__(
        self, sample: Array, *, metric: str = "cosine", keep: DTypeLike = None, seed: int = 0
    ) -> None:
        if metric not in METRICS:
            raise ValueError(f'{_OP}: metric is {metric!r}; expected "cosine", "dot" or "l2".')
        kept_dtype = None if keep is None else float_name(_OP, "keep is", keep)
        seed = integer(_OP, "seed", seed, 0, 2**64 - 1)
        sample = arrays.own_kind(_OP, "sample", sample)
        float_name(_OP, "sample has dtype", sample.dtype)
        mean, rotation = fit(sample, metric, seed)
        header = Header(metric, kept_dtype, len(mean), rotation.shape[-1], rows=0, next_id=0)
        stored = {name: np.empty(shape, dtype) for name, (dtype, shape) in header.layout().items()}
        stored |= {"mean": mean, "rotation": rotation}
        if device_of(sample) != "cpu":
            stored = {name: arrays.move_beside(array, sample) for name, array in stored.items()}
        self._set_up(header, stored)

    def _set_up(self, header: Header, stored: dict[str, Array], *, mapped: bool = False) -> Index:
        self._metric, self._keep, self._next_id = header.metric, header.keep, header.next_id
        self._mean, self._rotation = stored.pop("mean"), stored.pop("rotation")
        self._lock = threading.RLock()
        with self._turn():
            # New rows go to the last part. Only a mapped file is a part before that.
            self._parts = [Rows(stored, mapped=mapped)]
            if mapped:
                self._parts.append(Rows({name: np.array(x[:0]) for name, x in stored.items()}))
            arrays.wait_for_stream(self._mean)
        return self

    @property
    def metric(self) -> str:
        """As it was given: "cosine", "dot" or "l2"."""
        return self._metric

    @property
    def device(self) -> str:
        """Where the index lives: "cpu" or "cuda:N"."""
        return device_of(self._mean)

    @property
    def nbytes(self) -> int:
        """The bytes of all its arrays, with mapped ones and with the room for more rows."""
        with self._lock:
            columns = [column for part in self._parts for column in part.columns.values()]
            return sum(array.nbytes for array in (self._mean, self._rotation, *columns))

    def __len__(self) -> int:
        with self._lock:
            return sum(part.count - part.removed for part in self._parts)

    def __repr__(self) -> str:
        return (
            f"Index({len(self)} rows of {len(self._mean)}, metric={self._metric!r}, "
            f"keep={self._keep!r}, device={self.device!r})"
        )

    def __reduce__(self) -> NoReturn:
        raise TypeError(f"{_OP} cannot be pickled or copied; use its save and load.")

    def add(
        self,
        vectors: Array,
        ids: Array | Sequence[int] | None = None,
        *,
        tags: Array | Sequence[int] | None = None,
    ) -> Array:
        """Add rows. After an error, none was added.

        Args:
            vectors: Float [N, D], or [D] for one, on the index's device. They must be finite, also
                in `keep`, and unless the metric is "cosine" shorter than 2^56.
            ids: [N] integers from 0, all new to the index. By default they count on from the
                largest that was ever added.
            tags: [N] integers that fit int32, for `search` to choose rows by; 0 by default.

        Returns:
            The ids, int64 [N], of the kind of `vectors`.
        """
        op = f"{_OP}.add"
        with self._turn():
            kept_as = self._keep and np.dtype(KEPT_AS[self._keep])
            codes, factors, kept = _C.code_vectors(
                vectors, self._mean, self._rotation, METRICS.index(self._metric), kept_as, False
            )
            self._check_finite(op, "vectors", factors, self._keep)
            columns = {"codes": codes, "factors": factors} | ({"kept": kept} if self._keep else {})
            columns = {name: x.reshape(-1, x.shape[-1]) for name, x in columns.items()}
            count = len(columns["codes"])
            if sum(part.count for part in self._parts) + count > _MOST_ROWS:
                raise ValueError(f"{op}: that would make over {_MOST_ROWS} rows; use more indexes.")
            row_tags = (
                np.zeros(count, "int32")
                if tags is None
                else integers(op, "tags", tags, "int32", count)
            )
            new_ids = self._new_ids(op, ids, count)
            columns["ids"] = arrays.move_beside(new_ids, self._mean)
            columns["tags"] = arrays.move_beside(row_tags, self._mean)
            result = arrays.move_beside(new_ids, result_kind(op, vectors, self.device))
            self._parts[-1].append(columns, new_ids)
            self._next_id = max(self._next_id, int(new_ids.max(initial=-1)) + 1)
            arrays.wait_for_stream(self._mean)
            return result

    def remove(self, ids: Array | Sequence[int]) -> int:
        """Remove the rows with these ids, and return how many there were. Others are ignored."""
        distinct = np.unique(integers(f"{_OP}.remove", "ids", ids, "int64"))
        with self._turn():
            count = sum(part.remove(distinct) for part in self._parts)
            arrays.wait_for_stream(self._mean)
            return count

    def search(
        self,
        queries: Array,
        k: int,
        *,
        tags: Array | Sequence[int] | None = None,
        candidates: int | None = None,
    ) -> tuple[Array, Array]:
        """The `k` best rows for each query, best first, with ties to the row that was added first.

        Args:
            queries: Finite float [Q, D], or [D] for one query, on the index's device.
            k: 1 to 2,048.
            tags: [Q] integers. Each query then finds only the rows that have its tag.
            candidates: With `keep`, how many rows to rank by their kept vectors: `k` to 2,048. By
                default 10 k, held within 100 and 2,048.

        Returns:
            Scores, float32 [Q, k], and ids, int64 [Q, k], of the kind of `queries`; both are [k]
            for one query. Scores are exact with `keep`, and otherwise estimates. Under "l2" they
            are squared distances. Places that no row fills have id -1 and an infinite score.
        """
        op = f"{_OP}.search"
        k = integer(op, "k", k, 1, _MOST_CANDIDATES)
        if candidates is None:
            candidates = min(max(10 * k, 100), _MOST_CANDIDATES) if self._keep else k
        elif not self._keep:
            raise ValueError(
                f"{op}: candidates is given, but there are no vectors to rank them by; "
                "expected an index made with keep."
            )
        candidates = integer(op, "candidates", candidates, k, _MOST_CANDIDATES)
        with self._turn():
            planes, estimates, scaled = _code_queries(
                queries, self._mean, self._rotation, METRICS.index(self._metric), bool(self._keep)
            )
            if tags is not None:
                tags = self._query_tags(op, tags, len(planes) if planes.ndim == 2 else 1)
            found = [
                _C.search_estimates(
                    planes,
                    estimates,
                    rows["codes"],
                    rows["factors"],
                    tags,
                    rows["tags"],
                    candidates,
                )
                for rows in self._parts
            ]
            if self._keep:
                found = self._ranked(scaled, found, k)
            costs, ids = _merged(
                [
                    (x, part.columns["ids"][rows])
                    for part, (x, rows) in zip(self._parts, found, strict=True)
                ],
                k,
            )
            # An estimate of a small squared distance may be negative.
            scores = costs.clip(0, None) + 0 if self._metric == "l2" else 0 - costs
            kind = result_kind(op, queries, self.device)
            results = arrays.move_beside(scores, kind), arrays.move_beside(ids, kind)
            # This waits for a GPU, so it comes after all that the host can do meanwhile.
            if arrays.stream_of(estimates) is not None:
                self._check_finite(op, "queries", estimates, None)
            return results

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the index to one file. An old file is replaced only once the new one is whole."""
        with self._turn():
            _index_file.write(path, *self._contents())

    @classmethod
    def load(cls, path: str | os.PathLike[str], *, mmap: bool = False) -> Index:
        """Read a file that `save` wrote, onto the CPU. No code in it is run.

        Args:
            path: A file that is cut off or damaged is a `ValueError`.
            mmap: Leave the codes and kept vectors on disk until they are read; damage within those
                then goes unnoticed. `add` and `remove` work, and change the file only at `save`.
        """
        return cls.__new__(cls)._set_up(*_index_file.read(path, mmap=mmap), mapped=mmap)

    def to(self, device: Any) -> Index:
        """A copy of the index on "cpu", "cuda" or "cuda:N", or the index itself if it is there.

        On a GPU its arrays are PyTorch's if that is imported and has CUDA, and otherwise CuPy's.
        """
        like: Array = np.empty(0)
        torch = sys.modules.get("torch")
        if str(device).startswith("cuda") and torch is not None and torch.version.cuda:
            like = torch.empty(0, device="cpu")
        like = arrays.move_to(f"{_OP}.to", like, device)
        if device_of(like) == self.device:
            return self
        with self._turn():
            header, chunks = self._contents()
            stored = {
                name: joined(chunks[name], *form, like) for name, form in header.layout().items()
            }
        return type(self).__new__(type(self))._set_up(header, stored)

    @contextlib.contextmanager
    def _turn(self) -> Iterator[None]:
        # CuPy works on the current GPU, wherever its arrays are.
        on_device = self._mean.device if arrays.is_cupy(self._mean) else contextlib.nullcontext()
        with self._lock, on_device:
            yield

    def _contents(self) -> tuple[Header, dict[str, Iterator[Array]]]:
        """Each of the header's arrays, in chunks on the host."""
        size, width = len(self._mean), self._rotation.shape[-1]
        header = Header(self._metric, self._keep, size, width, len(self), self._next_id)
        return header, {
            "mean": iter([arrays.to_numpy(self._mean)]),
            "rotation": iter([arrays.to_numpy(self._rotation)]),
            **{
                name: itertools.chain(*(part.chunks(name) for part in self._parts))
                for name in self._parts[0].columns
            },
        }

    def _check_finite(self, op: str, name: str, terms: Array, keep: str | None) -> None:
        finite = np.isfinite(arrays.to_numpy(terms).reshape(-1, terms.shape[-1])[:, 0])
        if not finite.all():
            causes = ["has a NaN or an infinity as float32"]
            if self._metric != "cosine":
                causes += ["is longer than 2^56", *([f"overflows {keep}"] if keep else [])]
            raise ValueError(
                f"{op}: row {finite.argmin()} of {name} {', or '.join(causes)}; "
                "expected finite vectors."
            )

    def _new_ids(self, op: str, ids: Array | None, count: int) -> Array:
        if ids is None:
            if self._next_id + count > 2**63:
                raise ValueError(f"{op}: no ids are left after {self._next_id - 1}; pass ids.")
            return np.arange(count, dtype=np.int64) + min(self._next_id, 2**63 - 1)
        ids = integers(op, "ids", ids, "int64", count)
        ordered = np.sort(ids)
        maybe_old = ordered[ordered <= self._next_id - 1]
        faults = {
            "is negative": ordered[ordered < 0],
            "comes twice": ordered[1:][np.diff(ordered) == 0],
        }
        if len(maybe_old):
            is_old = np.any([part.has(maybe_old) for part in self._parts], axis=0)
            faults["is in the index already"] = maybe_old[is_old]
        for fault, culprits in faults.items():
            if len(culprits):
                raise ValueError(
                    f"{op}: id {culprits[0]} {fault}; expected new, distinct ids from 0."
                )
        return ids

    def _query_tags(self, op: str, tags: Array, count: int) -> Array:
        """Tags that are ready on the GPU stay there, so that a CUDA graph can capture the call."""
        if device_of(tags) == self.device != "cpu" and dtype_name(tags.dtype) == "int32":
            return tags
        return arrays.move_beside(integers(op, "tags", tags, "int32", count), self._mean)

    def _ranked(
        self, queries: Array, found: list[tuple[Array, Array]], k: int
    ) -> list[tuple[Array, Array]]:
        """For each part, the costs and rows of its best `k` candidates by their kept vectors."""
        candidates = [rows for _, rows in found]
        if len(found) > 1:
            # The parts must rank just the candidates that they would have as one.
            costs, rows = (np.concatenate(each, -1) for each in zip(*found, strict=True))
            losers = np.argsort(costs, kind="stable")[..., candidates[0].shape[-1] :]
            np.put_along_axis(rows, losers, -1, -1)
            candidates = np.split(rows, len(found), -1)
        ranked = []
        for part, rows in zip(self._parts, candidates, strict=True):
            with without_read_ahead(map_of(part["kept"])):
                scores, rows = _C.rescore_kept(queries, part["kept"], rows, k, self._metric == "l2")
            ranked.append((-scores, rows))
        return ranked


@operator(
    dict.fromkeys(["planes", "estimates", "scaled"], lambda _call: None),
    label="Index.search",
    traceable=False,
)
def _code_queries(
    queries: Array, mean: Array, rotation: Array, metric: int, for_ranking: bool
) -> tuple[Array, Array, Array | None]:
    return _C.code_vectors(
        queries, mean, rotation, metric, "float32" if for_ranking else None, True
    )


def _merged(found: list[tuple[Array, Array]], k: int) -> tuple[Array, Array]:
    """The least costs of all the parts, with their ids. Several parts are always NumPy's."""
    if len(found) == 1:
        return found[0]
    costs, ids = (np.concatenate(each, -1) for each in zip(*found, strict=True))
    best = np.argsort(costs, kind="stable")[..., :k]
    return np.take_along_axis(costs, best, -1), np.take_along_axis(ids, best, -1)
