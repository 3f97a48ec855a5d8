"""Which objects count as data, and that a copy of one shares no tensor with it."""

import threading
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

from qdqlint.worker.capture.batches import BatchStore, content_key
from qdqlint.worker.compare.tensors import Batch, float_outputs


class KeyValueCache(SimpleNamespace):
    pass


def test_a_copy_keeps_the_shape_of_an_object_and_shares_none_of_its_data():
    x = torch.ones(2, requires_grad=True) * 2
    graph = SimpleNamespace(x=x, parts={"same": x, "array": np.ones(2)}, name="a")
    graph.parent = graph
    (copied,) = Batch((graph,)).cloned().args
    assert copied.parent is copied
    assert copied.parts["same"] is copied.x
    x.data.zero_()
    graph.parts["array"][:] = 0
    assert (copied.x.tolist(), copied.parts["array"].tolist(), copied.name) == ([2, 2], [1, 1], "a")


@pytest.mark.parametrize(
    "other",
    [
        KeyValueCache(keys=torch.ones(2)),
        nn.Linear(2, 2),
        SimpleNamespace(x=torch.ones(2), model=nn.ReLU()),
        SimpleNamespace(x=torch.ones(2), lock=threading.Lock()),
        SimpleNamespace(x=torch.ones(2), words=[str(each) for each in range(20_000)]),
    ],
    ids=["cache", "module", "holds a module", "holds a lock", "vocabulary"],
)
def test_any_other_object_is_passed_on_as_it_is(other):
    assert Batch((other,)).cloned().args[0] is other
    assert not Batch((other,)).is_data
    assert list(float_outputs((torch.ones(1), other))) == ["output[0]"]


def test_batches_differ_by_any_of_their_data():
    def sparse(places):
        return torch.sparse_coo_tensor([places], [1.0, 1.0], (3,), check_invariants=True)

    def batches():
        yield from (sparse([0, 1]), sparse([0, 2]), ["a"], ["b"], np.zeros(2), np.ones(2))
        yield from (SimpleNamespace(x=torch.ones(2), size=size) for size in (1, 2))
        yield from (torch.nested.nested_tensor(torch.ones(3).split(x), layout=torch.jagged) for x in (1, 2))

    first, second = ([content_key(Batch((each,))) for each in batches()] for _ in range(2))
    assert first == second
    assert len(set(first)) == len(first)


def test_objects_come_back_from_the_disk():
    store, tensors = BatchStore(), torch.randn(3, 1 << 20)
    for each in tensors:
        store.add(Batch((SimpleNamespace(x=each.clone()),)))
    assert not store.stored[-1].batch.tensors
    assert torch.stack([batch.args[0].x for batch in store]).equal(tensors)


def test_text_is_no_constant_calibration():
    store = BatchStore()
    store.add(Batch((["some", "words"],)))
    assert not store.all_constant
