"""Networks written as users write them, with no knowledge of toughen. Tests and benchmarks share them."""

from torch import nn
from torch.nn import functional


class Block(nn.Module):
    def __init__(self, inputs, outputs, stride):
        super().__init__()
        self.norm_a, self.conv_a = (
            nn.BatchNorm2d(inputs),
            nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False),
        )
        self.norm_b, self.conv_b = nn.BatchNorm2d(outputs), nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False)
        self.skip = nn.Conv2d(inputs, outputs, 1, stride, bias=False) if inputs != outputs else None

    def forward(self, x):
        out = functional.relu(self.norm_a(x))
        skip = x if self.skip is None else self.skip(out)
        return self.conv_b(functional.relu(self.norm_b(self.conv_a(out)))) + skip


class PreActNet(nn.Module):
    """Functional activations and pooling, and `view` to flatten, as in most research code."""

    def __init__(self, stem, widths, depth, classes=10):
        super().__init__()
        self.stem = nn.Conv2d(3, stem, 3, padding=1, bias=False)
        self.blocks = nn.Sequential()
        for group, width in enumerate(widths):
            for position in range(depth):
                self.blocks.append(Block(stem, width, 2 if group and not position else 1))
                stem = width
        self.norm, self.head = nn.BatchNorm2d(stem), nn.Linear(stem, classes)

    def forward(self, x):
        out = functional.relu(self.norm(self.blocks(self.stem((x - 0.5) / 0.25))))
        out = functional.avg_pool2d(out, out.shape[2:])
        return self.head(out.view(out.size(0), -1))


def wrn_34_10():
    return PreActNet(16, [160, 320, 640], 5)


def preactresnet18():
    return PreActNet(64, [64, 128, 256, 512], 2)


def wrn_10_1():
    return PreActNet(16, [16, 32, 64], 1)


def wrn_10_2():
    return PreActNet(16, [32, 64, 128], 1)


class TwoConv(nn.Module):
    def __init__(self, channels=3, side=32, classes=10):
        super().__init__()
        self.conv1, self.conv2 = nn.Conv2d(channels, 16, 4, 2, 1), nn.Conv2d(16, 32, 4, 2, 1)
        self.fc1, self.fc2 = nn.Linear(32 * (side // 4) ** 2, 100), nn.Linear(100, classes)

    def forward(self, x):
        out = functional.relu(self.conv2(functional.relu(self.conv1(2 * x - 1))))
        return self.fc2(functional.relu(self.fc1(out.flatten(1))))


class _BiasedBlock(nn.Module):
    def __init__(self, inputs, stride):
        super().__init__()
        self.conv1, self.conv2 = nn.Conv2d(inputs, 16, 3, stride, 1), nn.Conv2d(16, 16, 3, 1, 1)
        self.shortcut = nn.Sequential(*([nn.Conv2d(inputs, 16, 1, stride)] if stride > 1 else []))

    def forward(self, x):
        return functional.relu(self.conv2(functional.relu(self.conv1(x))) + self.shortcut(x))


class ResNet2b(nn.Module):
    """The architecture of `resnet2b.pth` (Wang et al. 2021)."""

    mean, std = (0.4914, 0.4822, 0.4465), (0.2471, 0.2435, 0.2616)

    def __init__(self):
        super().__init__()
        self.conv1 = nn.Conv2d(3, 8, 3, 2, 1)
        self.layer1 = nn.Sequential(_BiasedBlock(8, 2), _BiasedBlock(16, 1))
        self.linear1, self.linear2 = nn.Linear(1024, 100), nn.Linear(100, 10)

    def forward(self, x):
        out = self.layer1(functional.relu(self.conv1(x))).flatten(1)
        return self.linear2(functional.relu(self.linear1(out)))


class _PaddedBlock(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.added = (outputs - inputs) // 2
        self.conv1 = nn.Conv2d(inputs, outputs, 3, 2 if self.added else 1, 1, bias=False)
        self.bn1 = nn.BatchNorm2d(outputs)
        self.conv2 = nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False)
        self.bn2 = nn.BatchNorm2d(outputs)

    def forward(self, x):
        out = self.bn2(self.conv2(functional.relu(self.bn1(self.conv1(x)))))
        skip = functional.pad(x[:, :, ::2, ::2], (0, 0, 0, 0, self.added, self.added)) if self.added else x
        return functional.relu(out + skip)


class ResNet20(nn.Module):
    """The architecture of `resnet20-12fca82f.th` (Idelbayev)."""

    mean, std = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)

    def __init__(self):
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(3, 16, 3, 1, 1, bias=False), nn.BatchNorm2d(16)
        self.layer1, self.layer2, self.layer3 = (
            nn.Sequential(_PaddedBlock(inputs, width), _PaddedBlock(width, width), _PaddedBlock(width, width))
            for inputs, width in [(16, 16), (16, 32), (32, 64)]
        )
        self.linear = nn.Linear(64, 10)

    def forward(self, x):
        out = self.layer3(self.layer2(self.layer1(functional.relu(self.bn1(self.conv1(x))))))
        return self.linear(out.mean((2, 3)))


# For each published checkpoint: its architecture, file, data set and normalisation.
FOREIGN = {
    "trades": (lambda: "smallcnn", "trades_mnist_smallcnn.pt", "mnist", {}),
    "resnet2b": (ResNet2b, "resnet2b.pth", "cifar10", {"mean": ResNet2b.mean, "std": ResNet2b.std}),
    "resnet20": (ResNet20, "resnet20-12fca82f.th", "cifar10", {"mean": ResNet20.mean, "std": ResNet20.std}),
}
