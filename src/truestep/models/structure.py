"""Facts about the shape of any model, and of its inputs."""

from collections.abc import Sequence

from torch import nn

COLOUR_CHANNELS = (1, 3, 4)


def channels_are_last(shape: Sequence[int]) -> bool:
    """Whether an image of this shape is height x width x channels."""
    return len(shape) == 3 and shape[-1] in COLOUR_CHANNELS and shape[0] > max(COLOUR_CHANNELS)


def repeated_blocks(model: nn.Module, prefix: str = "") -> dict[str, nn.Module]:
    """The outermost members of the model's lists of layers that are made of several layers."""
    blocks = {}
    is_list = isinstance(model, nn.ModuleList | nn.Sequential)
    for name, child in model.named_children():
        callable_whole = not isinstance(child, nn.ModuleList | nn.ModuleDict)
        composite = any(True for _ in child.children()) and any(True for _ in child.parameters())
        if is_list and callable_whole and composite:
            blocks[prefix + name] = child
        else:
            blocks |= repeated_blocks(child, f"{prefix}{name}.")
    return blocks
