"""The network that reads a picture's labels."""

from torch import Tensor, nn

from eraselab.sandbox.world import FACTORS, SUBJECTS

NOTHING = "nothing"  # no picture of this world at all; an empty landscape has the subject "none"
ANSWERS = FACTORS | {"subject": [*SUBJECTS, NOTHING]}


class Classifier(nn.Module):
    """Images in [-1, 1] to one tensor of logits for each of ANSWERS."""

    def __init__(self) -> None:
        super().__init__()
        self.features = convolutions([(32, 2), (64, 2), (64, 1), (96, 2), (128, 2), (192, 1)])
        self.sizes = [len(answers) for answers in ANSWERS.values()]
        self.heads = nn.Linear(192, sum(self.sizes))

    def forward(self, images: Tensor) -> list[Tensor]:
        return list(self.heads(self.features(images)).float().split(self.sizes, 1))


def convolutions(widths_and_strides: list[tuple[int, int]]) -> nn.Sequential:
    """A plain CNN from RGB images to one vector each."""
    layers: list[nn.Module] = []
    last = 3
    for width, stride in widths_and_strides:
        layers += [nn.Conv2d(last, width, 3, stride, 1, bias=False), nn.BatchNorm2d(width), nn.ReLU(inplace=True)]
        last = width
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten())
