"""An order of nodes in which activations die early."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable
from functools import cache

from gradient_builders.core import Node, Tensor, topological

_TYPICAL_SIZE = 32  # stands in for each size that only the run will tell
_NEGLIGIBLE_BYTES = 256


def estimated_bytes(tensor: Tensor) -> float:
    shape = tensor.spec.shape
    if shape is None:
        return 4.0 * _TYPICAL_SIZE**3
    sizes = (n if isinstance(n, int) else n.factor * _TYPICAL_SIZE ** len(n.atoms) for n in shape)
    return math.prod(sizes) * (tensor.dtype.itemsize if tensor.is_float else 4.0)


def schedule(outputs: Collection[Tensor]) -> list[Node]:
    """Each node runs just before it is needed, or as soon as running it frees memory.

    The outputs are finished shallowest first: the loss, then each layer's gradients from the last
    layer to the first.
    """
    return _Scheduler(outputs).run()


class _Scheduler:
    def __init__(self, outputs: Collection[Tensor]) -> None:
        self._outputs = dict.fromkeys(outputs)
        self._order: dict[Node, None] = {}
        self._depth: dict[Node, int] = {}
        self._readers: defaultdict[Tensor, list[Node]] = defaultdict(list)
        self._reads: dict[Node, list[Tensor]] = {}
        self._waiting: dict[Node, int] = {}
        self._bytes = cache(estimated_bytes)
        for node in topological(outputs):
            reads = self._reads[node] = [
                x for x in dict.fromkeys(node.operands) if x is not None and x.node
            ]
            # Shape arithmetic adds no depth, or it would pass for the longest chain of work.
            own = int(node.outputs[0].is_float)
            self._depth[node] = own + max((self._depth[x.node] for x in reads if x.node), default=0)
            self._waiting[node] = len(reads)
            for x in reads:
                self._readers[x].append(node)
        self._unread = {x: len(readers) for x, readers in self._readers.items()}

    def run(self) -> list[Node]:
        stack = self._shallowest_first(self._outputs)[::-1]
        while stack:
            node = stack[-1]
            if node in self._order:
                stack.pop()
            elif self._waiting[node]:  # the deepest operand goes first, so the others live briefly
                stack += self._shallowest_first(self._reads[node])
            else:
                self._place(node)
        return list(self._order)

    def _shallowest_first(self, tensors: Iterable[Tensor]) -> list[Node]:
        return sorted((x.node for x in tensors if x.node), key=self._depth.__getitem__)

    def _place(self, first: Node) -> None:
        pending = [first]
        while pending:
            node = pending.pop()
            if node in self._order or (node is not first and not self._is_free(node)):
                continue
            self._order[node] = None
            for x in self._reads[node]:
                self._unread[x] -= 1
                if self._unread[x] == 1:
                    pending += self._readers[x]
            for y in node.outputs:
                for reader in self._readers[y]:
                    self._waiting[reader] -= 1
                pending += self._readers[y]

    def _is_free(self, node: Node) -> bool:
        """Whether it can run now, and would leave no more memory in use."""
        if self._waiting[node]:
            return False
        # The graph's outputs take their memory whenever they are made.
        taken = sum(self._bytes(y) for y in node.outputs if y not in self._outputs)
        last_reads = (
            x for x in self._reads[node] if self._unread[x] == 1 and x not in self._outputs
        )
        return taken <= sum(map(self._bytes, last_reads)) + _NEGLIGIBLE_BYTES
