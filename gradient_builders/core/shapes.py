"""Shape rules for the operators where ONNX's own would lose track of a run-time size.

A rule takes the attributes and the inputs' specs, and returns the shape of the outputs. It returns
None to leave the node to ONNX. Rules run only when the first input's rank is known.
"""

from collections.abc import Callable
from typing import Any

from gradient_builders import traits
from gradient_builders.core import dims
from gradient_builders.core.dims import Dim, Shape, Symbol
from gradient_builders.core.einsum import spelled_out
from gradient_builders.core.schemas import Attrs
from gradient_builders.core.spec import DataType, Spec
from gradient_builders.core.values import Element, slice_of

ShapeRule = Callable[..., Shape | None]
RULES: dict[str, ShapeRule] = {}

_TO_THE_END = 2**31 - 1


def _shape_rule(*op_types: str) -> Callable[[ShapeRule], ShapeRule]:
    def register(rule: ShapeRule) -> ShapeRule:
        RULES.update(dict.fromkeys(op_types, rule))
        return rule

    return register


def _elements(spec: Spec | None) -> list[Element] | None:
    """The entries of a vector, as far as they are known, if its length is."""
    if spec is None:
        return None
    if spec.value is not None:
        return list(spec.value.ravel().tolist())
    length = dims.static(spec.shape)
    return [None] * length[0] if length and length[0] <= 64 else None


def _sizes(spec: Spec) -> Shape | None:
    entries = _elements(spec)
    return None if entries is None else tuple(dims.fresh() if n is None else n for n in entries)


def _shape(spec: Spec) -> Shape:
    assert spec.shape is not None
    return spec.shape


@_shape_rule(*traits.ELEMENTWISE - {"Clip", "IsNaN", "IsInf"})
def _broadcast(_: Attrs, *inputs: Spec) -> Shape | None:
    shapes = [spec.shape for spec in inputs if spec.shape is not None]
    return dims.broadcast_shapes(shapes) if len(shapes) == len(inputs) else None


@_shape_rule(*traits.SOFTMAX, "Clip")
def _unchanged(_: Attrs, x: Spec, *__: Spec | None) -> Shape | None:
    return x.shape


@_shape_rule("Expand")
def _expand(_: Attrs, x: Spec, shape: Spec) -> Shape | None:
    sizes = _sizes(shape)
    return None if sizes is None else dims.broadcast_shapes([sizes, _shape(x)])


@_shape_rule("ConstantOfShape")
def _constant_of_shape(_: Attrs, shape: Spec) -> Shape | None:
    return _sizes(shape)


@_shape_rule("Reshape")
def _reshape(attrs: Attrs, x: Spec, shape: Spec) -> Shape | None:
    entries = _elements(shape)
    if entries is None:
        return None
    sizes = [
        dims.fresh() if n is None else _shape(x)[i] if n == 0 and not attrs.get("allowzero") else n
        for i, n in enumerate(entries)
    ]
    if -1 in sizes:
        others = dims.product(n for n in sizes if n != -1)
        sizes[sizes.index(-1)] = dims.quotient(dims.product(_shape(x)), others)
    return tuple(sizes)


@_shape_rule("Flatten")
def _flatten(attrs: Attrs, x: Spec) -> Shape:
    axis = attrs.get("axis", 1)
    return dims.product(_shape(x)[:axis]), dims.product(_shape(x)[axis:])


@_shape_rule("Transpose")
def _transpose(attrs: Attrs, x: Spec) -> Shape:
    return tuple(_shape(x)[i] for i in attrs["perm"]) if "perm" in attrs else _shape(x)[::-1]


@_shape_rule("Shape")
def _shape_of(attrs: Attrs, x: Spec) -> Shape:
    return (len(_shape(x)[attrs.get("start", 0) : attrs.get("end")]),)


@_shape_rule("Concat")
def _concat(attrs: Attrs, *parts: Spec) -> Shape | None:
    if any(part.shape is None for part in parts):
        return None
    columns = list(zip(*map(_shape, parts), strict=True))
    sizes = [
        min(column, key=lambda n: (isinstance(n, Symbol), dims.is_vague(n))) for column in columns
    ]
    sizes[attrs["axis"]] = dims.total(columns[attrs["axis"]])
    return tuple(sizes)


@_shape_rule("Tile")
def _tile(_: Attrs, x: Spec, repeats: Spec) -> Shape | None:
    counts = _sizes(repeats)
    return counts and tuple(map(dims.product, zip(_shape(x), counts, strict=True)))


@_shape_rule("Range")
def _range(_: Attrs, *bounds: Spec) -> Shape | None:
    start, limit, step = (None if spec.value is None else spec.value.item() for spec in bounds)
    return (limit,) if start == 0 and step == 1 and isinstance(limit, Symbol) else None


@_shape_rule("Slice")
def _slice(
    _: Attrs, x: Spec, starts: Spec, ends: Spec, axes: Spec | None = None, steps: Spec | None = None
) -> Shape:
    first, last = _elements(starts), _elements(ends)
    along: Any = _elements(axes) if axes else first and range(len(first))
    if along is None or not all(isinstance(axis, int) for axis in along):
        return dims.unknown(len(_shape(x)))
    unknown: list[Element] = [None] * len(along)
    strides: Any = (_elements(steps) or unknown) if steps else [1] * len(along)
    sizes = list(_shape(x))
    for axis, *bounds in zip(along, first or unknown, last or unknown, strides, strict=True):
        sizes[axis] = _sliced_size(sizes[axis], *bounds)
    return tuple(sizes)


def _sliced_size(size: Dim, start: Any, end: Any, step: Any) -> Dim:
    if None in (start, end, step):
        return dims.fresh()
    if (start, step) == (0, 1) and (end == size or (isinstance(end, int) and end >= _TO_THE_END)):
        return size
    if isinstance(size, int) and all(isinstance(n, int) for n in (start, end, step)):
        # The runtime reads the largest end as "to the edge" in either direction.
        to_the_edge = step < 0 and end in (_TO_THE_END, 2**63 - 1)
        return len(slice_of(size, start, -size - 1 if to_the_edge else end, step))
    return dims.derived("slice", size, start, end, step)


@_shape_rule("MatMul")
def _matmul(_: Attrs, a: Spec, b: Spec) -> Shape | None:
    if b.shape is None:
        return None
    columns = b.shape[-1:] if len(b.shape) > 1 else ()
    return dims.broadcast_shapes([_shape(a)[:-2], b.shape[:-2]]) + _shape(a)[-2:-1] + columns


@_shape_rule("com.microsoft::MatMulNBits")
def _packed_matmul(attrs: Attrs, x: Spec, *_: Spec | None) -> Shape:
    return (*_shape(x)[:-1], attrs["N"])


_shape_rule("com.microsoft::MoE", "com.microsoft::QMoE")(_unchanged)


@_shape_rule("com.microsoft::GatherBlockQuantized")
def _packed_gather(attrs: Attrs, table: Spec, indices: Spec, *_: Spec | None) -> Shape | None:
    if indices.shape is None:
        return None
    *leading, last = _shape(table)
    per_element = 8 // attrs.get("bits", 4) if table.dtype == DataType.UINT8 else 1
    sizes = (*leading, dims.product([last, per_element]))
    axis = attrs.get("gather_axis", 0) % len(sizes)
    return (*sizes[:axis], *indices.shape, *sizes[axis + 1 :])


@_shape_rule("Einsum")
def _einsum(attrs: Attrs, *operands: Spec) -> Shape | None:
    shapes = [spec.shape for spec in operands if spec.shape is not None]
    if len(shapes) < len(operands):
        return None
    terms, result = spelled_out(attrs["equation"], [*map(len, shapes)])
    sizes: dict[str, Dim] = {}
    for term, shape in zip(terms, shapes, strict=True):
        for label, size in zip(term, shape, strict=True):
            sizes[label] = dims.broadcast(sizes.get(label, 1), size)
    return tuple(sizes[label] for label in result)


@_shape_rule("Conv")
def _conv(attrs: Attrs, x: Spec, w: Spec, *_: Spec | None) -> Shape | None:
    kernel = attrs.get("kernel_shape") or dims.static(w.shape and w.shape[2:])
    sizes = _shape(x)[2:]
    counts = _window_counts(attrs, sizes, kernel) if kernel else dims.unknown(len(sizes))
    return (_shape(x)[0], w.shape[0] if w.shape else dims.fresh(), *counts)


@_shape_rule("ConvTranspose")
def _conv_transpose(attrs: Attrs, x: Spec, w: Spec, *_: Spec | None) -> Shape:
    sizes = _shape(x)[2:]
    rank, auto_pad = len(sizes), attrs.get("auto_pad", "NOTSET")
    channels = dims.product([w.shape[1], attrs.get("group", 1)]) if w.shape else dims.fresh()
    if wanted := attrs.get("output_shape"):
        return (_shape(x)[0], channels, *wanted[-rank:])
    kernel = attrs.get("kernel_shape") or dims.static(w.shape and w.shape[2:])
    if not kernel:
        return (_shape(x)[0], channels, *dims.unknown(rank))
    pads = (auto_pad == "NOTSET" and attrs.get("pads")) or (0,) * 2 * rank
    result = [_shape(x)[0], channels]
    for axis, size in enumerate(sizes):
        stride = (attrs.get("strides") or (1,) * rank)[axis]
        reach = (kernel[axis] - 1) * (attrs.get("dilations") or (1,) * rank)[axis] + 1
        overhang = reach - stride + (attrs.get("output_padding") or (0,) * rank)[axis]
        overhang -= max(overhang, 0) if auto_pad.startswith("SAME") else sum(pads[axis::rank])
        result.append(dims.total([dims.product([size, stride]), overhang]))
    return tuple(result)


@_shape_rule("MaxUnpool")
def _max_unpool(attrs: Attrs, x: Spec, _: Spec, shape: Spec | None = None) -> Shape | None:
    return None if shape is None else _sizes(shape) or dims.unknown(len(_shape(x)))


@_shape_rule("MaxPool", "AveragePool", "LpPool")
def _pool(attrs: Attrs, x: Spec) -> Shape:
    return (*_shape(x)[:2], *_window_counts(attrs, _shape(x)[2:], attrs["kernel_shape"]))


def _window_counts(attrs: Attrs, sizes: Shape, kernel: tuple[int, ...]) -> list[Dim]:
    rank = len(sizes)
    auto_pad, ceil_mode = attrs.get("auto_pad", "NOTSET"), attrs.get("ceil_mode", 0)
    pads = (auto_pad == "NOTSET" and attrs.get("pads")) or (0,) * 2 * rank
    counts: list[Dim] = []
    for axis, size in enumerate(sizes):
        stride = (attrs.get("strides") or (1,) * rank)[axis]
        dilation = (attrs.get("dilations") or (1,) * rank)[axis]
        reach = (kernel[axis] - 1) * dilation + 1
        if auto_pad.startswith("SAME") and (ceil_mode or reach > kernel[axis]):
            counts.append(dims.fresh())  # the runtime and the specification disagree here
            continue
        slack = -1 if auto_pad.startswith("SAME") else pads[axis] + pads[axis + rank] - reach
        if ceil_mode:  # a last window that would start in the padding is dropped
            slack = min(slack + stride - 1, pads[axis] - 1)
        if (slack, stride) == (-1, 1):
            counts.append(size)
        elif isinstance(size, int) and size + slack >= 0:
            counts.append((size + slack) // stride + 1)
        else:
            counts.append(dims.derived("window", size, slack, stride))
    return counts


@_shape_rule("CenterCropPad")
def _center_crop_pad(attrs: Attrs, x: Spec, shape: Spec) -> Shape:
    result, wanted = list(_shape(x)), _sizes(shape)
    for i, axis in enumerate(attrs.get("axes") or range(len(result))):
        result[axis] = wanted[i] if wanted else dims.fresh()
    return tuple(result)


@_shape_rule("Resize")
def _resize(
    attrs: Attrs,
    x: Spec,
    _: Spec | None = None,
    scales: Spec | None = None,
    sizes: Spec | None = None,
) -> Shape:
    result = list(_shape(x))
    axes = attrs.get("axes") or range(len(result))
    wanted = _sizes(sizes) if sizes else None
    stretch = attrs.get("keep_aspect_ratio_policy", "stretch") == "stretch"
    factors: Any = _elements(scales)
    crops = attrs.get("coordinate_transformation_mode") == "tf_crop_and_resize"
    for i, axis in enumerate(axes):
        if wanted and stretch:
            result[axis] = wanted[i]
        elif factors and not crops and factors[i] is not None and factors[i] == int(factors[i]):
            result[axis] = dims.product([result[axis], int(factors[i])])
        else:  # how a fractional size rounds depends on the runtime's precision
            result[axis] = dims.fresh()
    return tuple(result)
