"""Draws docs/images/gradient-graph.svg: python -m scripts.graph_picture

The nodes and edges are those that ortgrad emits, less two small constants. Only their places are
chosen here. With a long or an open batch, the sum would lie between two casts.
"""

from pathlib import Path

import onnx

import ortgrad

PICTURE = Path(__file__).parents[1] / "docs" / "images" / "gradient-graph.svg"
MODEL = """
<ir_version: 10, opset_import: ["" : 21]>
layer (float[4, 2] x) => (float[4, 2] y)
<float[2, 2] weight = {0.5, -0.3, 0.4, 1.2}, float[2] bias = {-0.6, 0.3}> {
    [linear] product = MatMul(x, weight)
    [shift] shifted = Add(product, bias)
    [tanh] y = Tanh(shifted)
}
"""
GRID = """
.            weight                bias             .              .
x            linear                shift            tanh           y
weight_grad  linear_grad/Gemm      tanh_grad/Mul_1  tanh_grad/Sub  tanh_grad/Mul
bias_grad    shift_grad/ReduceSum  .                y_grad         .
"""
PLACES = {
    name: (80 + 180 * column, 30 + 80 * row)
    for row, line in enumerate(GRID.strip().splitlines())
    for column, name in enumerate(line.split())
}
WIDTH, HEIGHT = 144, 44
# Text lies only on filled shapes, and the lines are mid grey, so any page colour will do.
FORWARD, GRADIENT, LINE = ("#1f5fbf", "#dbe9ff"), ("#b4470b", "#ffe6d2"), "#848d97"


def text(x: float, y: float, words: str, colour: str, size: int) -> str:
    return f'<text x="{x}" y="{y}" fill="{colour}" font-size="{size}">{words}</text>'


def box(name: str, op_type: str | None, colours: tuple[str, str]) -> str:
    """A node or, without `op_type`, a tensor."""
    (x, y), (dark, light) = PLACES[name], colours
    place = f'x="{x - WIDTH / 2}" y="{y - HEIGHT / 2}" width="{WIDTH}" height="{HEIGHT}"'
    if op_type is None:
        outline = f'<rect {place} rx="{HEIGHT / 2}" fill="{light}" stroke="{dark}"/>'
        return outline + text(x, y + 5, name, dark, 15)
    labels = text(x, y - 2, op_type, "#fff", 15) + text(x, y + 14, name, light, 11)
    return f'<rect {place} rx="6" fill="{dark}"/>{labels}'


def arrow(start: str, end: str) -> str:
    (x, y), (to_x, to_y) = PLACES[start], PLACES[end]
    dx, dy = to_x - x, to_y - y
    hidden = 1 / max(abs(dx) / (WIDTH / 2 + 3), abs(dy) / (HEIGHT / 2 + 3))  # inside a box
    path = f"M{x + dx * hidden:.0f} {y + dy * hidden:.0f}"
    path += f"L{to_x - dx * hidden:.0f} {to_y - dy * hidden:.0f}"
    return f'<path d="{path}" stroke="{LINE}" stroke-width="1.8" marker-end="url(#tip)"/>'


def picture() -> str:
    model = onnx.parser.parse_model(MODEL)
    built = ortgrad.gradient_graph(model)
    graph = built.model.graph
    own = model.graph
    forward = {part.name for part in (*own.node, *own.input, *own.output, *own.initializer)}
    boxes = dict.fromkeys([*(x.name for x in (*graph.input, *graph.output)), *built.grads])
    boxes |= {node.name: node.op_type for node in graph.node}
    maker = {output: node.name for node in graph.node for output in node.output}
    edges = [(maker.get(x, x), node.name) for node in graph.node for x in dict.fromkeys(node.input)]
    edges += [(maker[y.name], y.name) for y in graph.output]
    lines = [
        '<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 880 300" width="880" '
        'font-family="Helvetica, Arial, sans-serif" text-anchor="middle">',
        "<title>y = tanh(x @ weight + bias) in blue, and its gradient in orange</title>",
        '<marker id="tip" viewBox="0 0 8 8" refX="7" refY="4" markerWidth="5" markerHeight="5" '
        f'orient="auto"><path d="M0 0L8 4L0 8z" fill="{LINE}"/></marker>',
        *(arrow(start, end) for start, end in edges if start in boxes),
        *(box(name, op, FORWARD if name in forward else GRADIENT) for name, op in boxes.items()),
        "</svg>\n",
    ]
    return "\n".join(lines)


if __name__ == "__main__":
    PICTURE.write_text(picture())
