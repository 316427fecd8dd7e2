"""Dense, convolutional and recurrent networks in plain PyTorch."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional


def mlp(widths: Sequence[int]) -> nn.Module:
    layers = [layer for pair in pairwise(widths) for layer in (nn.Linear(*pair), nn.ReLU())]
    return nn.Sequential(*layers[:-1])


def conv_norm(
    inputs: int, outputs: int, kernel: int, stride: int = 1, groups: int = 1
) -> nn.Module:
    conv = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=False)
    nn.init.kaiming_normal_(conv.weight)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs))


def fold_norms(network: nn.Module) -> nn.Module:
    """Fold each `conv_norm` as exporters do, so that PyTorch has the file's own parameters."""
    for block in list(network.modules()):
        if isinstance(block, nn.Sequential) and isinstance(block[-1], nn.BatchNorm2d):
            block[0] = nn.utils.fuse_conv_bn_eval(*block.eval())
            del block[1]
    return network


class Residual(nn.Module):
    def __init__(self, body: nn.Module, shortcut: nn.Module | None = None) -> None:
        super().__init__()
        self.body, self.shortcut = body, shortcut or nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        return self.body(x) + self.shortcut(x)


def pooled_classifier(layers: list[nn.Module], width: int, classes: int, folded: bool) -> nn.Module:
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, classes)
    network = nn.Sequential(*layers, *head)
    return fold_norms(network) if folded else network


def resnet(widths: Sequence[int], depth: int, classes: int, folded: bool = False) -> nn.Module:
    """A stage of `depth` basic blocks for each width."""
    width = widths[0]
    layers = [conv_norm(3, width, 7, 2), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)]
    for outputs in widths:
        for _ in range(depth):
            stride = 1 if outputs == width else 2
            body = nn.Sequential(
                conv_norm(width, outputs, 3, stride),
                nn.ReLU(inplace=True),
                conv_norm(outputs, outputs, 3),
            )
            shortcut = None if stride == 1 else conv_norm(width, outputs, 1, stride)
            layers += [Residual(body, shortcut), nn.ReLU(inplace=True)]
            width = outputs
    return pooled_classifier(layers, width, classes, folded)


def resnet50(classes: int) -> nn.Module:
    """Bottleneck blocks, with the stride in the 3×3 convolution."""
    width = 64
    layers = [conv_norm(3, width, 7, 2), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)]
    for inner, blocks, first_stride in ((64, 3, 1), (128, 4, 2), (256, 6, 2), (512, 3, 2)):
        for stride in [first_stride] + [1] * (blocks - 1):
            outputs = 4 * inner
            body = nn.Sequential(
                conv_norm(width, inner, 1),
                nn.ReLU(inplace=True),
                conv_norm(inner, inner, 3, stride),
                nn.ReLU(inplace=True),
                conv_norm(inner, outputs, 1),
            )
            shortcut = None if outputs == width else conv_norm(width, outputs, 1, stride)
            layers += [Residual(body, shortcut), nn.ReLU(inplace=True)]
            width = outputs
    return pooled_classifier(layers, width, classes, folded=False)


def mobilenet_v2(
    stem: int, stages: Sequence[Sequence[int]], features: int, classes: int, folded: bool = False
) -> nn.Module:
    """Each stage is (expansion, channels, blocks, stride of the first block)."""
    width = stem
    layers = [conv_norm(3, stem, 3, 2), nn.ReLU6(inplace=True)]
    for expansion, outputs, blocks, first_stride in stages:
        for stride in [first_stride] + [1] * (blocks - 1):
            hidden = width * expansion
            expand = [conv_norm(width, hidden, 1), nn.ReLU6(inplace=True)] if expansion > 1 else []
            body = nn.Sequential(
                *expand,
                conv_norm(hidden, hidden, 3, stride, groups=hidden),
                nn.ReLU6(inplace=True),
                conv_norm(hidden, outputs, 1),
            )
            layers.append(Residual(body) if stride == 1 and width == outputs else body)
            width = outputs
    layers += [conv_norm(width, features, 1), nn.ReLU6(inplace=True)]
    return pooled_classifier(layers, features, classes, folded)


class UNet(nn.Module):
    """Two levels: one goes up by a transposed convolution, the other by interpolation."""

    def __init__(self, width: int, classes: int) -> None:
        super().__init__()

        def block(inputs: int, outputs: int) -> nn.Module:
            conv = nn.Conv2d(inputs, outputs, 3, padding=1)
            return nn.Sequential(conv, nn.GroupNorm(2, outputs), nn.SiLU())

        self.down1, self.down2 = block(3, width), block(width, 2 * width)
        self.bottom = block(2 * width, 4 * width)
        self.widen = nn.ConvTranspose2d(4 * width, 2 * width, 2, stride=2)
        self.up2, self.up1 = block(4 * width, width), block(2 * width, width)
        self.head = nn.Conv2d(width, classes, 1)

    def forward(self, x: Tensor) -> Tensor:
        fine = self.down1(x)
        coarse = self.down2(functional.max_pool2d(fine, 2))
        x = self.bottom(functional.avg_pool2d(coarse, 2))
        x = self.up2(torch.cat([coarse, self.widen(x)], dim=1))
        x = functional.interpolate(x, scale_factor=2, mode="bilinear")
        return self.head(self.up1(torch.cat([fine, x], dim=1)))


class LstmTagger(nn.Module):
    """Two bidirectional layers, and a class for each token."""

    def __init__(self, tokens: int, width: int, hidden: int, classes: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(tokens, width)
        self.lstm = nn.LSTM(width, hidden, num_layers=2, batch_first=True, bidirectional=True)
        self.head = nn.Linear(2 * hidden, classes)

    def forward(self, input_ids: Tensor) -> Tensor:
        return self.head(self.lstm(self.embedding(input_ids))[0])


class LstmClassifier(nn.Module):
    """Two layers, and one class for the whole sequence."""

    def __init__(self, width: int, hidden: int, classes: int) -> None:
        super().__init__()
        self.lstm = nn.LSTM(width, hidden, num_layers=2, batch_first=True)
        self.head = nn.Linear(hidden, classes)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.lstm(x)[0][:, -1])
