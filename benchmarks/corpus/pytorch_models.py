"""Two of the corpus's training steps, layer for layer, in eager PyTorch. It does not import JAX.

`python -m benchmarks.corpus.pytorch_models NAME` times a few steps for each line that it reads,
and answers with a line of their seconds.
"""

import json
import sys
import time
from collections.abc import Callable

import torch
from torch import Tensor, nn

BATCH, CLASSES = 16, 10
_TIMED_STEPS = 2
_SPINNING_SECONDS = 0.25  # OpenMP's threads stay busy for a while, and would slow the next side


def _normalised(inputs: int, outputs: int, size: int, stride: int = 1) -> nn.Module:
    convolution = nn.Conv2d(inputs, outputs, size, stride, padding=size // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs))


class ResidualBlock(nn.Module):
    def __init__(self, inputs: int, width: int) -> None:
        super().__init__()
        stride = width // inputs
        self.first = _normalised(inputs, width, 3, stride)
        self.second = _normalised(width, width, 3)
        self.shortcut = nn.Identity() if stride == 1 else _normalised(inputs, width, 1, stride)

    def forward(self, x: Tensor) -> Tensor:
        return torch.relu(self.shortcut(x) + self.second(torch.relu(self.first(x))))


def flax_resnet() -> Callable[[], None]:
    layers, inputs = [_normalised(3, 16, 3), nn.ReLU()], 16
    for width in (16, 16, 16, 32, 32, 32, 64, 64, 64):
        layers.append(ResidualBlock(inputs, width))
        inputs = width
    model = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, CLASSES))
    model = model.to(memory_format=torch.channels_last)  # the quicker layout on a CPU
    return _step(model, torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, nesterov=True))


class VisionTransformer(nn.Module):
    def __init__(self, width: int = 192, tokens: int = 65) -> None:
        super().__init__()
        self.embed = nn.Conv2d(3, width, kernel_size=4, stride=4)
        self.class_token = nn.Parameter(torch.zeros(1, 1, width))
        self.positions = nn.Parameter(0.02 * torch.randn(tokens, width))
        settings = {"activation": "gelu", "batch_first": True, "norm_first": True, "dropout": 0.1}
        encoders = [nn.TransformerEncoderLayer(width, 3, 4 * width, **settings) for _ in range(4)]
        self.encoder = nn.Sequential(*encoders, nn.LayerNorm(width))
        self.classify = nn.Linear(width, CLASSES)

    def forward(self, images: Tensor) -> Tensor:
        patches = self.embed(images).flatten(2).transpose(1, 2)
        x = torch.cat([self.class_token.expand(len(images), -1, -1), patches], dim=1)
        return self.classify(self.encoder(x + self.positions)[:, 0])


def flax_vit() -> Callable[[], None]:
    model = VisionTransformer()
    return _step(model, torch.optim.AdamW(model.parameters(), lr=1e-3), clips=True)


def _step(
    model: nn.Module, optimiser: torch.optim.Optimizer, clips: bool = False
) -> Callable[[], None]:
    images = torch.randn(BATCH, 3, 32, 32).to(memory_format=torch.channels_last)
    labels = torch.randint(CLASSES, (BATCH,))

    def step() -> None:
        optimiser.zero_grad()
        nn.functional.cross_entropy(model(images), labels).backward()
        if clips:
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimiser.step()

    return step


def serve(step: Callable[[], None]) -> None:
    for _ in sys.stdin:
        step()
        seconds = []
        for _ in range(_TIMED_STEPS):
            start = time.perf_counter()
            step()
            seconds.append(time.perf_counter() - start)
        time.sleep(_SPINNING_SECONDS)
        print(json.dumps(seconds), flush=True)


if __name__ == "__main__":
    torch.manual_seed(0)
    serve({"flax_resnet": flax_resnet, "flax_vit": flax_vit}[sys.argv[1]]())
