"""What convert says of the weights that it did not reach."""

import collections
import math

from torch import nn

from ._adoption import is_convolution, is_layer, weight_names
from ._holder import Holder

_NAMES_SHOWN = 5
_LEAST_SHARE = 0.01  # of weights in other classes, such as routers, that is worth a warning


class Report:
    def __init__(self, model: nn.Module, skipped: set[nn.Module], idle_patterns: list[str]) -> None:
        self._model, self._skipped, self._idle_patterns = model, skipped, idle_patterns
        self.left: dict[nn.Module, str] = {}  # with what became of each, and why

    def text(self, quantizing: bool) -> str:
        names = {module: name or "the model" for name, module in self._model.named_modules()}
        layers = [module for module in names if is_layer(module)]
        # A convolution of another kind stays with torch on purpose, so it is not passed over.
        left = (x for x in names if is_convolution(x) and not is_layer(x))
        aside = self._skipped | {part for x in left for part in x.modules()}
        sizes = {x: size for x, size in _sizes(self._model).items() if x not in aside}
        others = {
            module: f"left alone (a {type(module).__name__} is no kind of layer that it runs)"
            for module, size in sizes.items()
            if size and not is_layer(module)
        }
        share = sum(sizes.get(x, 0) for x in self.left | others) / max(sum(sizes.values()), 1)
        lines = []
        no_linear = f"convert found no nn.Linear in this {type(self._model).__name__}"
        if not layers:
            lines.append(f"{no_linear}, and no convolution that it runs faster.")
        elif quantizing and not any(map(weight_names, layers)):
            lines.append(f"{no_linear}, and it does not quantize convolutions.")
        if self.left or share >= _LEAST_SHARE:
            lines.append(
                f"convert passed over {len(self.left)} of {len(layers)} layers and "
                f"{share:.1%} of the weights, embeddings aside:"
            )
            reasons = collections.defaultdict(list)
            for module, reason in (self.left | others).items():
                reasons[reason].append(names[module])
            lines += [f"  {reason}: {listed(named)}" for reason, named in reasons.items()]
        lines += [
            f"convert found no module for {pattern!r} in skip. A pattern covers the whole name, "
            "as '*.down_proj' does."
            for pattern in self._idle_patterns
        ]
        return "\n".join(lines)


def _sizes(model: nn.Module) -> dict[nn.Module, int]:
    """How many values each module has in matrices of its own. A shared one counts once."""
    tables = (x for x in model.modules() if isinstance(x, nn.Embedding | nn.EmbeddingBag))
    seen = {id(weight) for table in tables for weight in table.parameters()}
    sizes = dict.fromkeys(model.modules(), 0)
    for module in sizes:
        shapes = {
            id(weight): tuple(weight.shape)
            for name, weight in module.named_parameters(recurse=False)
            if not (nn.parameter.is_lazy(weight) or name.endswith("bias")) and weight.ndim > 1
        }
        if isinstance(module, Holder):
            shapes |= {id(x.values): x.shape for x in module.quantized_weights().values()}
        sizes[module] = sum(math.prod(shape) for key, shape in shapes.items() if key not in seen)
        seen.update(shapes)
    return sizes


def listed(names: list[str], joint: str = " and") -> str:
    more = f"{joint} {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
    return ", ".join(names[:_NAMES_SHOWN]) + more
