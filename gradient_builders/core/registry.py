"""Where gradient rules and lowerings are kept. Users' rules come in the same way as ours."""

import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import product
from typing import Any, Literal, TypeVar, get_args

from gradient_builders.core.context import NodeContext
from gradient_builders.core.node import DeviceKind, Node
from gradient_builders.core.schemas import OPSET, canonical_domain
from gradient_builders.errors import OrtgradError

F = TypeVar("F", bound=Callable[..., Any])
Key = tuple[str, str]  # domain and operator
When = Literal["read", "always", "differentiated", "for_kernels"]


@dataclass(frozen=True)
class Rule:
    """A gradient rule: `function(ctx, *output_gradients, **attributes)`.

    It returns one result for each input, with None for zero. Its keyword-only parameters are
    filled from the node's attributes.

    Attributes:
        wrt: The positions of the inputs that are differentiable, if not all. The function then
            returns results for these alone.
        nondifferentiable_outputs: The positions of outputs that carry no gradient.
        materialize_grads: Whether a float output without a gradient gets zeros rather than None.
        broadcasts: Whether results have the output's shape, and are summed to each input's.
        opset: The opset that `ctx.op` speaks.
    """

    function: Callable[..., Any]
    wrt: Sequence[int] | None = None
    nondifferentiable_outputs: Collection[int] = ()
    materialize_grads: bool = True
    broadcasts: bool = False
    opset: int = OPSET

    @cached_property
    def required_seeds(self) -> int:
        """How many output gradients the function takes. A node may leave some outputs out."""
        parameters = _signature(self.function).parameters.values()
        positional = (p for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD)
        return sum(p.default is p.empty for p in positional) - 1

    @property
    def is_built_in(self) -> bool:
        return getattr(self.function, "__module__", "").startswith("gradient_builders.")

    @property
    def name(self) -> str:
        return getattr(self.function, "__name__", repr(self.function))


@dataclass(frozen=True)
class Lowering:
    """Says a node with simpler ones: `function(ctx, *inputs, **attributes)`.

    It returns the node's outputs, or None if this node needs no lowering.

    Attributes:
        when: "read" lowers each node as the model is read. "always" waits until the model has been
            edited (put in training mode, say). "differentiated" lowers only the nodes that a
            gradient passes, so that the rest keep their fast kernels. "for_kernels" does the same,
            and only where the CPU's native kernels will run.
        opsets: The opsets of the operator's domain in which it applies.
    """

    function: Callable[..., Any]
    when: When
    opsets: range


Rules = Mapping[Any, Rule | Callable[..., Any]]
"""By node name, or by operator: "Relu", "my.ops::Warp" or ("my.ops", "Warp")."""

RULES: dict[Key, Rule] = {}
USER_RULES: dict[Key, Rule] = {}
LOWERINGS: dict[Key, list[Lowering]] = {}
PATTERNS: dict[Key, list[Callable[..., Any]]] = {}
KERNEL_PATTERNS: dict[DeviceKind, dict[Key, list[Callable[..., Any]]]] = {"cpu": {}, "cuda": {}}


def gradient(*op_types: str, domain: str = "", **options: Any) -> Callable[[F], F]:
    """Register a built-in rule. The options are those of `Rule`."""

    def register(function: F) -> F:
        for op_type in op_types:
            assert (domain, op_type) not in RULES, f"{op_type} has two rules"
            RULES[domain, op_type] = Rule(function, **options)
        return function

    return register


def no_gradient(*op_types: str, domain: str = "") -> None:
    """Declare operators whose results are constant, or piecewise so, in all their float inputs."""
    gradient(*op_types, domain=domain, wrt=())(lambda ctx, *_: ())


def register_gradient(
    op_type: str,
    *,
    domain: str = "",
    opset: int = OPSET,
    override: bool = False,
    wrt: Sequence[int] | None = None,
    nondifferentiable_outputs: Collection[int] = (),
    materialize_grads: bool = True,
    broadcasts: bool = False,
) -> Callable[[F], F]:
    """Register a rule for an operator or a model-local function, for the whole process.

    An operator that ortgrad can already differentiate needs `override=True`. See `Rule` for the
    function and the other options.
    """
    if not isinstance(op_type, str):
        raise OrtgradError('register_gradient needs an operator: @register_gradient("Round").')
    key = (canonical_domain(domain), op_type)

    def register(function: F) -> F:
        if not override and any(key in table for table in (RULES, USER_RULES, LOWERINGS)):
            raise OrtgradError(
                f"{op_type} already has a gradient rule. Pass override=True to replace it, or "
                "rules={...} to replace it for one call."
            )
        USER_RULES[key] = Rule(
            function, wrt, nondifferentiable_outputs, materialize_grads, broadcasts, opset
        )
        return function

    return register


def lowering(*op_types: str, domain: str = "", when: When = "differentiated") -> Callable[[F], F]:
    """Register a lowering. Operators that opset 21 lacks are always lowered when read."""
    return _lowering(op_types, domain, when, range(1 if domain else OPSET, 10_000))


def upgrade(*op_types: str, since: int = 1, before: int = 10_000) -> Callable[[F], F]:
    """Register how to say in opset 21 what an operator meant in opsets `since` to `before - 1`."""
    return _lowering(op_types, "", "read", range(since, before))


def _lowering(op_types: Sequence[str], domain: str, when: When, opsets: range) -> Callable[[F], F]:
    def register(function: F) -> F:
        for op_type in op_types:
            LOWERINGS.setdefault((domain, op_type), []).append(Lowering(function, when, opsets))
        return function

    return register


def pattern(
    *op_types: str, domain: str = "", kernels: Collection[DeviceKind] = ()
) -> Callable[[F], F]:
    """Register a fusion of several nodes, tried at the last of them before the reverse pass.

    It is called like a lowering, with a `PatternContext`, and returns None if nothing matches.
    One that pays only with the native `kernels` of some devices is tried there, after lowering.
    """
    tables = [KERNEL_PATTERNS[device] for device in kernels] or [PATTERNS]

    def register(function: F) -> F:
        for table, op_type in product(tables, op_types):
            table.setdefault((domain, op_type), []).append(function)
        return function

    return register


def lowerings_of(node: Node) -> list[Lowering]:
    found = LOWERINGS.get((node.domain, node.op_type), ())
    return [entry for entry in found if node.version in entry.opsets]


class RuleBook:
    """The rules in force for one call: a node's own, its operator's, a registered one, ours."""

    def __init__(
        self,
        rules: Rules | None = None,
        node_rules: Rules | None = None,
        target: DeviceKind = "cpu",
        for_kernels: bool = False,
    ) -> None:
        if target not in get_args(DeviceKind):
            raise OrtgradError(f'Unknown target {target!r}. Use "cpu" or "cuda".')
        self.target = target  # users' rules may ask
        self.for_kernels = for_kernels
        if not all(isinstance(table or {}, Mapping) for table in (rules, node_rules)):
            raise OrtgradError(
                'Give rules and node_rules as dicts, such as {"Relu": rule}. '
                "For a file of rules, call ortgrad.load_rules."
            )
        given = {_key(operator): _as_rule(rule) for operator, rule in (rules or {}).items()}
        self._by_operator = USER_RULES | given
        self.operators = [f"{domain}::{name}" if domain else name for domain, name in given]
        self._by_node = {name: _as_rule(rule) for name, rule in (node_rules or {}).items()}
        # The names refer to the first model that is read with these rules.
        self.has_unresolved_names = bool(given or self._by_node)

    @property
    def node_names(self) -> Collection[str]:
        return self._by_node.keys()

    def expand_glob(self, pattern: str, names: Collection[str]) -> None:
        """Give the rule of `pattern` to those of `names` that have none of their own."""
        self._by_node = dict.fromkeys(names, self._by_node.pop(pattern)) | self._by_node

    def users_rule(self, node: Node) -> Rule | None:
        return None if node.internal else self.users_rule_for(node.domain, node.op_type, node.name)

    def users_rule_for(self, domain: str, op_type: str, name: str) -> Rule | None:
        return self._by_node.get(name) or self._by_operator.get((domain, op_type))

    def rule(self, node: Node) -> Rule | None:
        # The last is for a custom operator that a rule emits.
        key = (node.domain, node.op_type)
        return self.users_rule(node) or RULES.get(key) or self._by_operator.get(key)


def _key(operator: str | Key) -> Key:
    domain, op_type = operator.rpartition("::")[::2] if isinstance(operator, str) else operator
    return canonical_domain(domain), op_type


def _as_rule(rule: Rule | Callable[..., Any]) -> Rule:
    if not isinstance(rule, Rule) and not callable(rule):
        raise OrtgradError(f"A gradient rule is a function or an ortgrad.Rule, not {rule!r}.")
    return rule if isinstance(rule, Rule) else Rule(rule)


def invoke(function: Callable[..., Any], ctx: NodeContext, arguments: Sequence[Any]) -> Any:
    """Call a rule or a lowering, with the attributes that it asks for by keyword."""
    keywords = {}
    for name, parameter in _signature(function).parameters.items():
        if parameter.kind is parameter.KEYWORD_ONLY:
            value = ctx.node.attr(name)
            if value is not None or parameter.default is parameter.empty:
                keywords[name] = value
    return function(ctx, *arguments, **keywords)


def names_all_of(function: Callable[..., Any], node: Node) -> bool:
    """Whether a lowering has a parameter for each input and attribute that `node` has."""
    try:
        _signature(function).bind_partial(None, *node.inputs, **node.attrs)
    except TypeError:
        return False
    return True


def _signature(function: Callable[..., Any]) -> inspect.Signature:
    # A callable object need not be hashable.
    return (_known_signature if inspect.isfunction(function) else inspect.signature)(function)


_known_signature = lru_cache(maxsize=1024)(inspect.signature)
