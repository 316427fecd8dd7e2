import numpy as np

from tests.gradient_builders.sample import Sample, floats

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
TIME, BATCH, WIDTH, HIDDEN = 3, 2, 1, 2


def recurrent(name, *, bias=True, lengths=None, initial=False, peepholes=False, **attrs):
    ways = 2 if attrs.get("direction") == "bidirectional" else 1
    rows, states = GATES[name] * HIDDEN, 2 if name == "LSTM" else 1
    x, state = (TIME, BATCH, WIDTH), (ways, BATCH, HIDDEN)
    if attrs.get("layout"):
        x, state = (BATCH, TIME, WIDTH), (BATCH, ways, HIDDEN)

    def small(*shape, salt=0):
        return floats(*shape, low=-0.8, high=0.8, salt=salt)

    inputs = [
        floats(*x),
        small(ways, rows, WIDTH),
        small(ways, rows, HIDDEN),
        small(ways, 2 * rows) if bias else None,
        lengths and np.array(lengths, np.int32),
        *(small(*state, salt=i + 1) if initial else None for i in range(states)),
        *([small(ways, 3 * HIDDEN)] if peepholes else []),
    ]
    return Sample(name, *inputs, outputs=1 + states, hidden_size=HIDDEN, **attrs)


BOTH = {"direction": "bidirectional"}
ACTIVATIONS = {"activation_alpha": [0.3, 0.9, 0.7, 1.2], "activation_beta": [0.4, 0.1, 0.6]}

SAMPLES = [
    recurrent("RNN", bias=False),
    recurrent("RNN", initial=True, lengths=[3, 1], **BOTH),
    recurrent("RNN", clip=0.63, direction="reverse", order=1),
    recurrent("RNN", bias=False, activations=["Softsign"], order=1),
    recurrent("RNN", activations=["ScaledTanh", "Relu"], order=1, **ACTIVATIONS, **BOTH),
    recurrent("GRU", bias=False, activations=["Sigmoid", "LeakyRelu"], order=1),
    recurrent("RNN", layout=1, initial=True, reference=True, order=1),
    recurrent("GRU", initial=True),
    recurrent("GRU", linear_before_reset=1, direction="reverse", lengths=[2, 3]),
    recurrent("GRU", bias=False, initial=True, lengths=[0, 2], order=1, **BOTH),
    recurrent("GRU", clip=0.7, linear_before_reset=1, initial=True, order=1),
    recurrent("GRU", activations=["HardSigmoid", "Elu"], order=1),
    recurrent("GRU", activations=["Softplus", "ThresholdedRelu"], order=1),
    recurrent("GRU", layout=1, reference=True, order=1),
    recurrent("LSTM"),
    recurrent("LSTM", initial=True, peepholes=True, direction="reverse", opset=11),
    recurrent("LSTM", initial=True, lengths=[2, 0], order=1, **BOTH),
    recurrent("LSTM", clip=0.45, initial=True, peepholes=True, order=1),
    recurrent("LSTM", input_forget=1, bias=False, order=1),
    recurrent("LSTM", activations=["HardSigmoid", "Affine", "ScaledTanh"], order=1, **ACTIVATIONS),
    recurrent("LSTM", layout=1, reference=True, order=1),
]
