"""Keeps a run's lengths and packs the same on all its ranks, and after each of its restarts.

They follow from the media, which one node may lack and which the user may mend meanwhile. Other
packs would leave ranks with unequal steps, and a resumed epoch with records that are never seen.
"""

from __future__ import annotations

import base64
import json
import os
import time
import zlib
from collections import Counter
from pathlib import Path

import numpy as np
import torch.distributed
from torch.utils.data import get_worker_info

from qwen_vl_safe._datasets.corpus import Numbers
from qwen_vl_safe._runtime.shared_files import short_hash
from qwen_vl_safe.errors import RequestError

Arrays = dict[str, Numbers]

_FORMAT, _VERSION = "qwen-vl-safe-packs", 1
_WRITING_TAKES_S = 10.0
_MOST_BYTES_IN_A_VALUE = 4 << 20  # torch's store refuses more than 8 MiB

_times_asked = Counter[str]()
_unnamed_datasets = Counter[Path]()


def remembered_name(records: object, ledger: Path) -> str:
    """What stays the same when a dataset's content changes: its path, or its turn in the script."""
    if isinstance(records, (str, os.PathLike)):
        return os.path.abspath(records)
    _unnamed_datasets[ledger] += 1
    return f"dataset {_unnamed_datasets[ledger]} of this script"


class Memory:
    """One dataset's packs in a run's ledger folder. The first rank to write them decides."""

    def __init__(self, ledger: Path, name: str, identity: str) -> None:
        self._name, self._identity = name, identity
        self._path = ledger / f"packs-{short_hash(name)}-{identity}.json"

    def recall(self) -> Arrays | None:
        """The packs of this run, if it has begun before.

        Raises:
            RequestError: It began with other records or settings.
        """
        for path in self._path.parent.glob(f"packs-*-{self._identity}.json"):
            return _read(path)
        for path in self._path.parent.glob(f"packs-{short_hash(self._name)}-*.json"):
            if path != self._path:  # which another rank may have written just now
                raise RequestError(
                    f"the ledger remembers packs of {self._name} from other records or settings, "
                    "so a resumed run would miss some records and repeat others. To resume, put "
                    f"those back; for a new run, name a new ledger folder or delete {path}"
                )
        return None

    def keep(self, arrays: Arrays) -> Arrays:
        data = _encoded(arrays, self._name)
        try:
            with self._path.open("xb") as file:
                file.write(data)
        except FileExistsError:
            return _read(self._path)
        return arrays

    def replace(self, arrays: Arrays, writer: int) -> None:
        draft = self._path.with_name(f".{self._path.name}.{writer}")
        draft.write_bytes(_encoded(arrays, self._name))
        draft.replace(self._path)


def _read(path: Path) -> Arrays:
    give_up_at = time.monotonic() + _WRITING_TAKES_S
    while not (data := path.read_bytes()).endswith(b"\n") and time.monotonic() < give_up_at:
        time.sleep(0.05)  # another rank is writing it
    try:
        return _decoded(data)
    except (ValueError, KeyError, TypeError, zlib.error) as error:
        remedy = "; the run was stopped before it began, so delete it" * (data[-1:] != b"\n")
        raise RequestError(f"cannot read the packs in {path}: {error}{remedy}") from error


def _encoded(arrays: Arrays, name: str = "") -> bytes:
    packed = {
        key: base64.b64encode(zlib.compress(values.astype("<u4").tobytes(), 1)).decode()
        for key, values in arrays.items()
    }
    entry = {"format": _FORMAT, "version": _VERSION, "event": "packs", "dataset": name}
    return (json.dumps({**entry, "arrays": packed}) + "\n").encode()


def _decoded(data: bytes) -> Arrays:
    entry = json.loads(data)
    if entry["version"] != _VERSION:
        raise ValueError(f"they are in version {entry['version']!r}; upgrade qwen-vl-safe")
    return {
        key: np.frombuffer(zlib.decompress(base64.b64decode(text)), "<u4").astype(np.int64)
        for key, text in entry["arrays"].items()
    }


def has_other_ranks() -> bool:
    distributed = torch.distributed
    is_up = distributed.is_available() and distributed.is_initialized()
    return is_up and distributed.get_world_size() > 1 and get_worker_info() is None


def as_the_first_rank_has(identity: str, arrays: Arrays) -> Arrays:
    """The arrays of the first rank that comes here with them.

    No rank waits for one that has not come. A collective would, and so would hang a script that
    makes its dataset on one rank first, or on one rank alone.
    """
    _times_asked[identity] += 1
    key, rank = (
        f"qwen_vl_safe/{identity}/{_times_asked[identity]}",
        str(torch.distributed.get_rank()),
    )
    store = torch.distributed.distributed_c10d._get_default_store()
    if store.compare_set(f"{key}/first", "", rank).decode() != rank:
        pieces = range(int(store.get(f"{key}/pieces")))
        return _decoded(b"".join(store.get(f"{key}/{number}") for number in pieces))
    text = _encoded(arrays).decode()
    starts = range(0, len(text), _MOST_BYTES_IN_A_VALUE)
    for number, start in enumerate(starts):
        store.set(f"{key}/{number}", text[start : start + _MOST_BYTES_IN_A_VALUE])
    store.set(f"{key}/pieces", str(len(starts)))
    return arrays
