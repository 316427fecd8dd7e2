"""Where gradient rules and rewrites are kept. Users' rules come in the same way as ours."""

import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, Literal, TypeVar

from gradient_builders.core import targets
from gradient_builders.core.context import NodeContext
from gradient_builders.core.node import Node
from gradient_builders.core.options import UnknownOption, unknown_options
from gradient_builders.core.schemas import MICROSOFT, OPSET, canonical_domain
from gradient_builders.core.targets import DeviceKind, DeviceTarget
from gradient_builders.errors import OrtgradError

F = TypeVar("F", bound=Callable[..., Any])
Key = tuple[str, str]  # domain and operator
Stage = Literal[
    # Lowerings: `function(ctx, *inputs, **attributes)`.
    "read",  # as the model is read
    "always",  # once the model has been edited, or put in training mode
    "differentiated",  # only where a gradient passes, so that other nodes keep their fast kernels
    # Patterns: the same, with a `PatternContext`.
    "derivatives",  # before differentiation, where the whole has a shorter or safer derivative
    "recognition",  # with or without a gradient, where the whole has a native kernel
    # The compiler's passes, in order: `function(node, options)`.
    "half_precision",  # `function(node, options, rounded)`, where `rounded` casts an operand
    "large_weights",
    "forms",
    "identities",  # `function(node)`
    "host_values",
    "channels_last",  # `function(node, layout)`
    "tuning",
    "fusion",
    "cuda_forms",
    "long_sums",
]
LOWERING_STAGES: tuple[Stage, ...] = ("read", "always", "differentiated")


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
class Rewrite:
    """A function that gives other tensors for a node's outputs, or None to leave the node alone.

    Attributes:
        opsets: The opsets of the operator's domain in which it applies.
        kernels: If given, it applies only with the native kernels of these devices, and is then
            tried before the portable rewrites.
        fixed_in: For a workaround, the first onnxruntime that is known not to need it. It applies
            to sessions on an older one, and to written files.
        where: A test of the node that several rewrites share, such as one of its types.
    """

    function: Callable[..., Any]
    stage: Stage
    opsets: range = range(10_000)
    kernels: Collection[DeviceKind] = ()
    fixed_in: tuple[int, int] | None = None
    where: Callable[[Node], bool] | None = None

    def applies(self, node: Node, target: DeviceTarget) -> bool:
        if self.kernels and not (target.has_kernels and target.kind in self.kernels):
            return False
        if self.fixed_in and target.runtime and target.runtime >= self.fixed_in:
            return False
        return node.version in self.opsets and (self.where is None or self.where(node))


Rules = Mapping[Any, Rule | Callable[..., Any]]
"""By node name, or by operator: "Relu", "my.ops::Warp" or ("my.ops", "Warp")."""

RULES: dict[Key, Rule] = {}
USER_RULES: dict[Key, Rule] = {}
REWRITES: dict[Key, list[Rewrite]] = {}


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
        if not override and (key in RULES or key in USER_RULES or registered(key)):
            raise OrtgradError(
                f"{op_type} already has a gradient rule. Pass override=True to replace it, or "
                "rules={...} to replace it for one call."
            )
        USER_RULES[key] = Rule(
            function, wrt, nondifferentiable_outputs, materialize_grads, broadcasts, opset
        )
        return function

    return register


def rewrite(stage: Stage, *operators: str | Key, **options: Any) -> Callable[[F], F]:
    """Register a rewrite. The options are those of `Rewrite`."""

    def register(function: F) -> F:
        for operator in operators:
            entries = REWRITES.setdefault(_key(operator), [])
            entries.append(Rewrite(function, stage, **options))
            entries.sort(key=lambda entry: not entry.kernels)
        return function

    return register


def lowering(
    *op_types: str, domain: str = "", when: Stage = "differentiated", **options: Any
) -> Callable[[F], F]:
    """Say a node with simpler ones. Operators that opset 21 lacks are always lowered when read."""
    opsets = range(1 if domain else OPSET, 10_000)
    return rewrite(when, *((domain, name) for name in op_types), opsets=opsets, **options)


def upgrade(*op_types: str, since: int = 1, before: int = 10_000) -> Callable[[F], F]:
    """Say in opset 21 what an operator meant in opsets `since` to `before - 1`."""
    return rewrite("read", *op_types, opsets=range(since, before))


def pattern(
    *op_types: str, domain: str = "", kernels: Collection[DeviceKind] = ()
) -> Callable[[F], F]:
    """Make one node of several, trying at the last of them.

    That is for the sake of the derivative, or with `kernels`, for those devices' native kernels.
    """
    stage: Stage = "recognition" if kernels else "derivatives"
    return rewrite(stage, *((domain, name) for name in op_types), kernels=kernels)


def registered(key: Key, stages: Collection[Stage] = LOWERING_STAGES) -> list[Rewrite]:
    return [entry for entry in REWRITES.get(key, ()) if entry.stage in stages]


def rewrites_of(
    node: Node, stages: Collection[Stage] = LOWERING_STAGES, target: DeviceTarget = targets.CPU
) -> list[Rewrite]:
    """Those to try on `node`, in order. By default, its portable lowerings."""
    entries = REWRITES.get((node.domain, node.op_type), ())
    return [entry for entry in entries if entry.stage in stages and entry.applies(node, target)]


class RuleBook:
    """The rules in force for one call: a node's own, its operator's, a registered one, ours."""

    def __init__(
        self,
        rules: Rules | None = None,
        node_rules: Rules | None = None,
        target: DeviceTarget | DeviceKind = "cpu",
    ) -> None:
        self.target = target if isinstance(target, DeviceTarget) else targets.named(target)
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


def apply_rewrite(function: Callable[..., Any], ctx: NodeContext) -> Any:
    """Call a lowering or a pattern on its node. It gives None for options that it does not know."""
    with suppress(UnknownOption):
        return _apply_known(function, ctx)
    return None


def unknown_option(node: Node) -> str | None:
    """What keeps the lowerings and patterns of one of the runtime's operators from this node."""
    try:
        for entry in rewrites_of(node):
            _apply_known(entry.function, NodeContext(node))
        for entry in rewrites_of(node, ["derivatives"]):
            _check_options(entry.function, node)
    except UnknownOption as option:
        return str(option)
    return None


def _apply_known(function: Callable[..., Any], ctx: NodeContext) -> Any:
    _check_options(function, ctx.node)
    inputs = list(ctx.node.inputs)
    while ctx.node.domain == MICROSOFT and inputs and inputs[-1] is None:
        inputs.pop()  # one that is left out need not be known
    return invoke(function, ctx, inputs)


def _check_options(function: Callable[..., Any], node: Node) -> None:
    if unknown := unknown_options(function, node):
        raise UnknownOption(", ".join(unknown))


def _signature(function: Callable[..., Any]) -> inspect.Signature:
    # A callable object need not be hashable.
    return (_known_signature if inspect.isfunction(function) else inspect.signature)(function)


_known_signature = lru_cache(maxsize=1024)(inspect.signature)
