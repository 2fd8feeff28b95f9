"""The smallest change to an image that makes a convolutional classifier give another answer (a local minimum)."""

from pathlib import Path

import torch
from matplotlib.figure import Figure
from torch import nn

import nlpbridge as nb

SIZE = 8
NAMES = ["horizontal", "vertical", "diagonal"]


def bars(count):
    """Noisy pictures of one bar each, and their labels."""
    labels, places = torch.randint(3, (count,)), torch.randint(2, SIZE - 2, (count, 1, 1))
    row, column = torch.arange(SIZE)[:, None], torch.arange(SIZE)
    kinds = torch.broadcast_tensors(row == places, column == places, row - column == places - SIZE // 2)
    images = torch.stack(kinds)[labels, torch.arange(count)]
    return (0.7 * images + 0.3 * torch.rand(count, SIZE, SIZE))[:, None], labels


def train():
    net = nn.Sequential(nn.Conv2d(1, 4, 3), nn.Softplus(), nn.AvgPool2d(2), nn.Flatten(), nn.Linear(36, 3))
    optimizer = torch.optim.Adam(net.parameters(), lr=0.03)
    for _ in range(200):
        images, labels = bars(64)
        optimizer.zero_grad()
        nn.functional.cross_entropy(net(images), labels).backward()
        optimizer.step()
    return net.eval()


def draw(image, changed, before, after):
    figure = Figure(figsize=(8, 3), layout="constrained")
    left, middle, right = figure.subplots(1, 3, subplot_kw={"xticks": [], "yticks": []})
    for axes, picture, label in ((left, image, before), (right, changed, after)):
        axes.imshow(picture.squeeze().numpy(), cmap="gray", vmin=0, vmax=1)
        axes.set_title(f"classified as {NAMES[label]}")
    figure.colorbar(middle.imshow((changed - image).squeeze().numpy(), cmap="RdBu_r", vmin=-0.2, vmax=0.2), shrink=0.7)
    middle.set_title("the change")
    Path("build").mkdir(exist_ok=True)
    figure.savefig("build/adversarial.png")


def main():
    torch.manual_seed(0)
    net = train()
    image, _ = bars(1)
    before, wanted = net(image)[0].topk(2).indices.tolist()
    others = [label for label in range(3) if label != wanted]

    def lead(x):
        scores = net(x)[0]
        return scores[wanted] - scores[others]

    problem = nb.Problem(
        lambda x: (x - image).square().sum(),
        x0=image,
        lower=0,
        upper=1,
        constraints={"lead": nb.Constraint(lead, lower=0.1)},
    )
    result = problem.solve()
    after = net(result.x.float()).argmax().item()
    draw(image, result.x, before, after)
    print(f"{result.status.name}: a change of length {result.fun**0.5:.2f} turns {NAMES[before]} into {NAMES[after]}.")
    print("See build/adversarial.png.")
    return result, before, after


if __name__ == "__main__":
    main()
