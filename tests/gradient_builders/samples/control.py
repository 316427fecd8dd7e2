import numpy as np

from tests.gradient_builders.sample import Sample, floats

YES, NO = np.array(True), np.array(False)
H, W, XS = floats(2, 2), floats(2, 2, low=-1, high=1), floats(3, 2, 2)

BRANCHES = """g () => (y, z) {
    y, z = If(c) <
        then_branch = a () => (float[?,?] p, float[?,?] q) {
            m = MatMul(x, w) p = Tanh(m) q = Identity(x) },
        else_branch = b () => (float[?,?] r, float[?,?] s) { r = Mul(x, x) s = Sin(v) }>
}"""
NESTED_BRANCHES = """g () => (y) {
    y = If(c) <
        then_branch = a () => (p) {
            e = Exp(x)
            p = If(d) <then_branch = t () => (i) { i = Sin(e) },
                else_branch = f () => (j) { j = Mul(e, w) }>
        },
        else_branch = b () => (r) { r = Neg(w) }>
}"""
GUARDED_SQUEEZE = """g () => (y) <int64[1] one = {1}> {
    size = Shape<start=1, end=2>(x)
    c = Equal(size, one)
    s = If(c) <then_branch = a () => (p) { p = Squeeze(x, one) },
        else_branch = b () => (q) { q = Identity(x) }>
    y = Sin(s)
}"""
LOOP = """g () => (last, all) {
    last, all = Loop(n, c, h) <body = b (int64 i, bool go, s) => (bool on, next, float out) {
        on = Identity(go) m = MatMul(s, w) next = Tanh(m)
        t = CastLike(i, s) scaled = Mul(s, t) square = Mul(scaled, s)
            out = ReduceSum<keepdims = 0>(square)
    }>
}"""
WHILE = """g () => (y) <float limit = {9}, bool yes = {1}> {
    y = Loop("", yes, h) <body = b (int64 i, bool go, s) => (bool on, next) {
        square = Mul(w, w) gain = Exp(square) next = Mul(s, gain)
        size = ReduceL1<keepdims=0>(next) on = Less(size, limit)
    }>
}"""
GROWING = """g () => (y) {
    y = Loop(n, "", h) <body = b (int64 i, bool go, s) => (bool on, next) {
        on = Identity(go) t = Sin(s) more = Mul(t, w) next = Concat<axis=0>(s, more)
    }>
}"""
SWAPPING = """g () => (y) <float[2] zero = {0, 0}, int64 none = {0}> {
    y, other, count = Loop(n, "", zero, h, none)
        <body = b (int64[1] i, bool go, a, c, k) => (bool on, p, q, l) {
        on = Identity(go) p = Sin(c) q = Mul(a, w) j = Squeeze(i) l = Add(k, j)
    }>
}"""
NESTED_LOOPS = """g () => (y) <int64 one = {1}> {
    y = Loop(n, "", h) <body = outer (int64 i, bool go, s) => (bool on, next) {
        on = Identity(go)
        next = Loop(i, "", s) <body = inner (int64 j, bool going, u) => (bool more, v) {
            more = Identity(going) first = Less(j, one)
            v = If(first) <then_branch = t () => (p) { p = Mul(u, w) },
                else_branch = f () => (q) { q = Sin(u) }>
        }>
    }>
}"""
VECTOR_CONDITION = """g () => (y) {
    y = Loop(n, c, h) <body = b (int64[1] i, bool[1] go, s) => (bool[1] on, next) {
        on = Identity(go) next = Sin(s)
    }>
}"""
NO_STATE = """g () => (y) {
    y = Loop(n, "") <body = b (int64 i, bool go) => (bool on, out) {
        on = Identity(go) row = Gather<axis = -1>(x, i) out = Sin(row)
    }>
}"""
SCAN = """g () => (last, all) {
    last, all = Scan(h, xs) <num_scan_inputs = 1, %s body = b (s, x) => (next, out) {
        m = MatMul(s, w) sum = Add(m, x) next = Tanh(sum) out = Mul(next, v)
    }>
}"""
TWO_WAY_SCAN = """g () => (p, q) {
    p, q = Scan(xs, xs) <num_scan_inputs = 2, scan_input_directions = [1, 0],
        scan_output_directions = [0, 1],
        body = b (x, y) => (a, c) {
            a = Gemm<alpha = 0.5, transA = 1>(w, y) m = Mul(x, y) c = Sin(m) }>
}"""
SUMMING_SCAN = """g () => (y) {
    y = Scan(h, xs) <num_scan_inputs = 1,
        body = b (s, x) => (next) { t = Add(s, x) next = Add(t, w) }>
}"""
RESHAPING_SCAN = """g () => (y) <int64[1] flat = {4}> {
    y = Scan(xs) <num_scan_inputs = 1, body = b (x) => (out) {
        s = Sin(x) v = Reshape(s, flat) t = Tanh(v) m = Mul(t, v) out = Mul(m, v)
    }>
}"""
NESTED_SCANS = """g () => (last, all) {
    last, all = Scan(h, xs) <num_scan_inputs = 1, body = outer (s, x) => (next, out) {
        next, out = Scan(s, x) <num_scan_inputs = 1, scan_input_directions = [1],
            body = inner (u, row) => (v, o) {
            m = Mul(u, row) a = Mul(m, w) v = Sin(a) o = Mul(v, s)
        }>
    }>
}"""
LOOP_IN_SCAN = """g () => (y) {
    y = Scan(h, counts) <num_scan_inputs = 1, body = outer (s, count) => (float[?] next) {
        next = Loop(count, "", s) <body = inner (int64 i, bool go, u) => (bool on, v) {
            on = Identity(go) m = Mul(u, w) v = Sin(m)
        }>
    }>
}"""
BATCHED_SCAN = """<ir_version: 3, opset_import: ["" : 8]>
    g () => (float[?,?] last, float[?,?,?] all) {
    last, all = Scan(%s, h, xs) <num_scan_inputs = 1, directions = [%d],
        body = b (float[2] s, float[2] x) => (float[2] next, float[2] out) {
        m = Mul(s, x) next = Tanh(m) out = Mul(next, w)
    }>
}"""
ROW, OTHER = floats(2), floats(2, salt=1)
AXES = "scan_input_axes = [%d], scan_output_axes = [%d],"
BACKWARDS = "scan_input_directions = [%d], scan_output_directions = [%d],"

SAMPLES = [
    *(Sample.text("If", BRANCHES, c=c, x=H, w=W, v=floats(2, 2, salt=1)) for c in (YES, NO)),
    Sample.text("If", NESTED_BRANCHES, c=YES, d=NO, x=ROW, w=OTHER),
    Sample.text("If", GUARDED_SQUEEZE, x=floats(2, 1, 3)),
    Sample.text("Loop", LOOP, n=np.array(3), c=YES, h=H, w=W),
    Sample.text("Loop", LOOP, n=np.array(0), c=YES, h=H, w=W),
    Sample.text("Loop", LOOP, n=np.array(2), c=NO, h=H, w=W, order=1),
    Sample.text("Loop", LOOP, n=3, c=True, h=H, w=W),
    Sample.text("Loop", WHILE, h=ROW, w=floats(2, low=0.5, high=1)),
    Sample.text("Loop", GROWING, n=np.array(2), h=floats(1, 2), w=ROW),
    Sample.text("Loop", SWAPPING, n=np.array(3), h=ROW, w=OTHER),
    Sample.text("Loop", NESTED_LOOPS, n=np.array(3), h=ROW, w=OTHER),
    Sample.text("Loop", VECTOR_CONDITION, n=np.array([2]), c=np.array([True]), h=ROW, order=1),
    Sample.text("Loop", NO_STATE, n=np.array(2), x=floats(2, 3)),
    Sample.text("Scan", SCAN % "", h=H, xs=XS, w=W, v=ROW),
    Sample.text(
        "Scan", SCAN % (AXES % (1, -1) + BACKWARDS % (1, 0)), h=H, xs=floats(2, 3, 2), w=W, v=ROW
    ),
    Sample.text(
        "Scan",
        SCAN % (AXES % (-1, 1) + BACKWARDS % (0, 1)),
        h=H,
        xs=floats(2, 2, 3),
        w=W,
        v=ROW,
        order=1,
    ),
    Sample.text("Scan", TWO_WAY_SCAN, xs=XS, w=W),
    Sample.text("Scan", SUMMING_SCAN, h=ROW, xs=floats(3, 2), w=OTHER),
    Sample.text("Scan", RESHAPING_SCAN, xs=XS),
    Sample.text("Scan", NESTED_SCANS, h=ROW, xs=floats(2, 2, 2, low=-1, high=1), w=OTHER),
    Sample.text("Scan", LOOP_IN_SCAN, h=ROW, counts=np.array([2, 0, 1]), w=OTHER),
    Sample.text("Scan", BATCHED_SCAN % ('""', 0), h=H, xs=floats(2, 3, 2), w=ROW),
    Sample.text(
        "Scan", BATCHED_SCAN % ("n", 1), n=np.array([3, 2]), h=H, xs=floats(2, 3, 2), w=ROW, order=1
    ),
]
