import numpy as np

from tests.gradient_builders.sample import Sample, floats

X, ROW, OTHER = floats(3, 2), floats(2), floats(2, salt=1)
YES, NO = np.array(True), np.array(False)

PICK = "g () => (y) { s = SplitToSequence%s e = SequenceAt(s, at) y = Sin(e) }"
REJOIN = "g () => (y) { e = Sin(x) s = SplitToSequence%s y = ConcatFromSequence%s(s) }"
EDIT = """g () => (y) {
    e = Sin(a) two = SequenceConstruct(e, b) three = SequenceInsert(two, c, into)
    four = SequenceInsert(three, a) fewer = SequenceErase(four, outof) least = SequenceErase(fewer)
    joined = ConcatFromSequence<axis = -1>(least) y = Mul(joined, joined)
}"""
APPEND = """g () => (y) {
    rows = SplitToSequence<keepdims = 0>(x) count = SequenceLength(rows) none = SequenceEmpty()
    last, all = Loop(count, "", h, none)
        <body = b (int64 i, bool go, s, list) => (bool on, next, longer) {
        on = Identity(go) row = SequenceAt(rows, i) m = Mul(s, row) next = Sin(m)
        longer = SequenceInsert(list, next)
    }>
    y = ConcatFromSequence<%s>(all)
}"""
FEEDBACK = """g () => (y) <int64 end = {-1}> {
    first = SequenceConstruct(h)
    all = Loop(n, "", first) <body = b (int64 i, bool go, list) => (bool on, longer) {
        on = Identity(go) s = SequenceAt(list, end) m = Mul(s, w) t = Sin(m)
            next = Concat<axis = 0>(t, s)
        longer = SequenceInsert(list, next)
    }>
    y = ConcatFromSequence<axis = 0>(all)
}"""
CAPTURED = """g () => (y) {
    layers = SequenceConstruct(a, b)
    y = Loop(n, "", h) <body = l (int64 i, bool go, s) => (bool on, next) {
        on = Identity(go) w = SequenceAt(layers, i) m = Mul(s, w) next = Sin(m)
    }>
}"""
MAP = """g () => (y) {
    parts = SplitToSequence(x, sizes)
    mapped = SequenceMap(parts, w)
        <body = b (float[?,?] e, float[?] v) => (float[?,?] r) { m = Mul(e, v) r = Sin(m) }>
    y = ConcatFromSequence<axis = 0>(mapped)
}"""
CHOSEN = """g () => (y) {
    start = SequenceConstruct(a)
    s = If(c) <then_branch = t () => (p) { m = Mul(a, b) p = SequenceInsert(start, m) },
               else_branch = f () => (q) { q = Identity(start) }>
    y = ConcatFromSequence<axis = 0, new_axis = 1>(s)
}"""
OPTIONAL = "g () => (y) { o = Optional(x) e = OptionalGetElement(o) y = Sin(e) }"
MAYBE = """g () => (y) {
    o = If(c) <then_branch = t () => (p) { m = Mul(a, b) p = Optional(m) },
               else_branch = f () => (q) { q = Optional<type = float[2]>() }>
    has = OptionalHasElement(o)
    y = If(has) <then_branch = u () => (r) { e = OptionalGetElement(o) r = Sin(e) },
                 else_branch = v () => (s) { s = Cos(a) }>
}"""
NOTHING_YET = """g () => (float[?] y) {
    none = Optional<type = float[2]>()
    o = Loop(n, "", none) <body = b (int64 i, bool go, s) => (bool on, next) {
        on = Identity(go) has = OptionalHasElement(s)
        v = If(has) <then_branch = t () => (p) { e = OptionalGetElement(s) p = Mul(e, x) },
                     else_branch = f () => (q) { q = Sin(x) }>
        next = Optional(v)
    }>
    y = OptionalGetElement(o)
}"""

SAMPLES = [
    Sample.text("SequenceAt", PICK % "<axis = 1, keepdims = 0>(x)", x=X, at=np.array(-1)),
    Sample.text("SequenceAt", PICK % "<keepdims = 0>(x, each)", x=X, each=1, at=2, order=1),
    Sample.text(
        "SequenceAt", PICK % "<keepdims = 0>(x, sizes)", x=X, sizes=[1, 1, 1], at=2, order=1
    ),
    Sample.text("SequenceAt", PICK % "(x)", x=X, at=1, order=1),
    Sample.text("SequenceAt", PICK % "(x, each)", x=X, each=2, at=1),
    Sample.text("SequenceAt", PICK % "(x, sizes)", x=X, sizes=[1, 2], at=np.array(-2)),
    Sample.text(
        "SplitToSequence", REJOIN % ("<keepdims = 0>(e)", "<axis = -1, new_axis = 1>"), x=X
    ),
    Sample.text("SplitToSequence", REJOIN % ("<axis = 1, keepdims = 0>(e)", "<axis = 0>"), x=X),
    Sample.text("SplitToSequence", REJOIN % ("(e)", "<axis = 1>"), x=X),
    Sample.text(
        "SplitToSequence",
        REJOIN % ("(e, each)", "<axis = 0, new_axis = 1>"),
        x=floats(4, 2),
        each=np.array(2),
    ),
    Sample.text("SequenceInsert", EDIT, a=ROW, b=floats(3), c=floats(1), into=-1, outof=0),
    Sample.text(
        "SequenceInsert",
        EDIT,
        a=ROW,
        b=floats(3),
        c=floats(1),
        into=np.array(-2),
        outof=np.array(-2),
    ),
    Sample.text("SequenceInsert", APPEND % "axis = 1, new_axis = 1", x=X, h=ROW),
    Sample.text("SequenceInsert", APPEND % "axis = 0", x=X, h=ROW, order=1),
    Sample.text("SequenceInsert", FEEDBACK, n=np.array(2), h=floats(1, 2), w=ROW),
    Sample.text("SequenceConstruct", CAPTURED, n=np.array(2), h=floats(2, salt=2), a=ROW, b=OTHER),
    *(Sample.text("SequenceConstruct", CHOSEN, c=c, a=ROW, b=OTHER) for c in (YES, NO)),
    Sample.text("SequenceMap", MAP, x=X, sizes=[1, 2], w=ROW),
    Sample.text("SequenceMap", MAP, x=X, sizes=np.array(2), w=ROW),
    Sample.text("Optional", OPTIONAL, x=ROW),
    *(Sample.text("Optional", MAYBE, c=c, a=ROW, b=OTHER) for c in (YES, NO)),
    Sample.text("Optional", NOTHING_YET, n=np.array(3), x=ROW, order=1),
]
