"""Put stored weights into a module, all of them or none."""

from collections.abc import Mapping

from torch import Tensor, nn

from toughen.errors import ToughenError


def load_weights(module: nn.Module, weights: Mapping[str, Tensor], origin: str) -> None:
    wanted = module.state_dict()
    problems = [f"it has no {name}" for name in wanted if name not in weights]
    problems += [f"the model has no {name}" for name in weights if name not in wanted]
    problems += [
        f"{name} is {tuple(weights[name].shape)} there but {tuple(tensor.shape)} in the model"
        for name, tensor in wanted.items()
        if name in weights and not nn.parameter.is_lazy(tensor) and weights[name].shape != tensor.shape
    ]
    if problems:
        more = f", and {len(problems) - 1} more differences" if problems[1:] else ""
        raise ToughenError(
            f"{origin} does not fit the model ({problems[0]}{more}); pass the architecture that it was saved from."
        )
    module.load_state_dict(weights)
