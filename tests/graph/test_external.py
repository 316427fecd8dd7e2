"""External data is read without a file descriptor for each tensor."""

import os

import numpy as np
import onnx
import pytest

from ortgrad.graph.read import read
from tests.graphs import normal, parse


def saved(folder, weights, **options):
    model = parse("g (float x) => (float y) { y = Neg(x) }", **weights)
    options |= {"save_as_external_data": True, "size_threshold": 0}
    onnx.save(model, folder / "m.onnx", **options)
    return {n: x.const_value for n, x in read(folder / "m.onnx").graph.initializers.items()}


@pytest.mark.skipif(not os.path.isdir("/dev/fd"), reason="counts the open files")  # noqa: PTH112
@pytest.mark.parametrize(("one_file", "most"), [(True, 1), (False, 64)])
def test_many_tensors_take_few_descriptors(tmp_path, one_file, most):
    weights = {f"w{i}": normal(3, 2, seed=i) for i in range(100)}
    tensors = saved(tmp_path, weights, all_tensors_to_one_file=one_file)
    before = len(os.listdir("/dev/fd"))  # noqa: PTH208

    for name, tensor in tensors.items():
        np.testing.assert_array_equal(tensor.numpy(), weights[name], strict=True)
        assert tensor.tobytes() == weights[name].tobytes()

    assert len(os.listdir("/dev/fd")) <= before + most  # noqa: PTH208


def test_every_kind_of_tensor_is_read_from_its_place(tmp_path):
    dtype = onnx.helper.tensor_dtype_to_np_dtype
    weights = {
        "packed": np.int8([-8, 7, 3]).astype(dtype(onnx.TensorProto.INT4)),
        "unaligned": normal(2, 2, dtype=np.float64),
        "scalar": np.array(1.5).astype(dtype(onnx.TensorProto.BFLOAT16)),
        "flags": np.array([True, False]),
    }
    for name, tensor in saved(tmp_path, weights).items():
        np.testing.assert_array_equal(np.asarray(tensor), weights[name], strict=True)
